from text.conftest import load, load_reference, tokenizer_folder  # noqa: F401
