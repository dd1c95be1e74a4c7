"""A tokenizer for a checkpoint that keeps its own in an older format than tokenizer.json."""

import tempfile
from pathlib import Path

import transformers

from truetoken.backends.torch.failures import guarded_load
from truetoken.checkpoints.checkpoint import Checkpoint
from truetoken.errors import LoadError
from truetoken.text.tokenizer import Tokenizer


def convert_tokenizer(checkpoint: Checkpoint, *, trust_remote_code: bool) -> Tokenizer:
    """Has transformers convert the tokenizer, writing nothing to its folder. Raises LoadError."""
    failure = f"{checkpoint.name} has no tokenizer.json, and transformers cannot make one"
    if trust_remote_code:
        checkpoint.fetch_for_transformers(trust_remote_code=True)
    with guarded_load(failure), tempfile.TemporaryDirectory() as folder:
        theirs = transformers.AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=trust_remote_code
        )
        sources = theirs.vocab_files_names.values()
        if not getattr(theirs, "is_fast", False):
            raise LoadError(f"{failure} from a {type(theirs).__name__}")
        # Given no files, transformers makes up a vocabulary of special tokens alone.
        if not any((checkpoint.folder / file).is_file() for file in sources):
            raise LoadError(f"{failure}: the vocabulary's files are missing too")
        theirs.save_pretrained(folder)
        return Tokenizer.from_folder(Path(folder), checkpoint.config)
