"""The parts of `truetoken compare`. Each holds a fixed amount, however long the text is."""
