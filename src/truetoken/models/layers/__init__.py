"""The parts that layers are made of. Each describes itself and records itself."""
