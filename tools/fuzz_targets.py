"""What fuzz_parsers.py runs. A target takes any bytes, and raises only if a parser is at fault.

Targets that need files write them in the current folder.
"""

import io
import json
import struct
from contextlib import suppress
from itertools import pairwise, product, starmap
from pathlib import Path
from types import SimpleNamespace

from PIL import ExifTags, Image

from truetoken.api.anthropic.blocks import BlockReader
from truetoken.api.anthropic.request import MessagesRequest
from truetoken.api.caikit.bodies import GenerationBody, TaskReader
from truetoken.api.common.body import BodyReader
from truetoken.api.common.json_text import parse_json_body
from truetoken.api.ollama.messages import chat_messages
from truetoken.api.openai.responses.items import ItemReader
from truetoken.api.openai.responses.request import ResponsesRequest
from truetoken.chat.formats import call_formats, reasoning_formats
from truetoken.chat.json_fields import objects
from truetoken.chat.messages import read_messages
from truetoken.chat.parts import CallPart, join_parts
from truetoken.chat.reply import CallRules, ReplyFormat, ReplyReader
from truetoken.chat.tools import tool_use
from truetoken.checkpoints.gguf.architectures import ARCHITECTURES
from truetoken.checkpoints.opening import open_checkpoint
from truetoken.checkpoints.safetensors import list_tensors
from truetoken.cli.parser import CommandParser
from truetoken.cli.serve import serve
from truetoken.engine.cache.disk.page_file import PageFile
from truetoken.errors import InvalidRequestError, LoadError, UsageError
from truetoken.files.formats import Format, Records, guess_format
from truetoken.files.lines import FileError, open_source
from truetoken.files.reader import TextRows, survey
from truetoken.images.processors import Gemma4Processor, IdeficsProcessor, QwenProcessor, View
from truetoken.images.views import view_pixels
from truetoken.models.families import FAMILIES
from truetoken.models.native import check_supported
from truetoken.server.routes import ROUTERS
from truetoken.service import Limits
from truetoken.service.images import ImageReader
from truetoken.text.detokenizer import Detokenizer
from truetoken.text.stops import StopMatcher
from truetoken.types import Finish

LIMITS = Limits(max_json_depth=6, max_json_containers=40, max_image_pixels=10**6)
READER = BodyReader(LIMITS)
# Every body that a route registers, so that a new route is fuzzed without a line here.
_MODELS = SimpleNamespace(limits=LIMITS, adapter_loaders=True)
_ROUTES = [route for router in ROUTERS for route in router(_MODELS, READER).operations]
BODIES = [route.body for route in _ROUTES if isinstance(route.body, type)]
CUT = "~"  # where an input's text is cut into pieces


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


def translate_response(data):
    request = READER.parse(data, ResponsesRequest)
    reader = ItemReader(request, LIMITS.max_prompt_chars)
    reader.tools.declare(request.tools)
    for item, where in objects(request.input, "input"):
        reader.read(item, where)
    reader.finish()
    return request.echo(), request.chat(reader), request.options(reader, 64)


def translate_message(data):
    request = READER.parse(data, MessagesRequest)
    reader = BlockReader(request, LIMITS.max_prompt_chars)
    reader.read_head(request.system, request.tools)
    reader.read_turns(request.messages)
    reader.finish()
    return request.chat(reader), request.options()


def body(data):
    readers = [lambda model=model: READER.parse(data, model) for model in BODIES]
    readers += [lambda: translate_response(data), lambda: translate_message(data)]
    for read in (*readers, lambda: TaskReader(LIMITS).parse(data, GenerationBody)):
        try:
            read()
        except Exception as error:
            if not (isinstance(error, InvalidRequestError) or hasattr(error, "status_code")):
                raise
            f"{error}{getattr(error, 'param', '')}".encode()  # it must fit in a reply
    with suppress(InvalidRequestError):
        assert depth_of(parse_json_body(data, LIMITS)) <= LIMITS.max_json_depth


def safetensors(data):
    path = Path("model.safetensors")
    is_header = data.startswith(b"{")
    path.write_bytes(len(data).to_bytes(8, "little") + data + bytes(64) if is_header else data)
    with suppress(LoadError):
        for tensor in list_tensors(path).values():
            assert tensor.view().data.nbytes == tensor.num_bytes


def gguf(data):
    """The input is a header. Zeros follow it for the tensors of the seeds."""
    path = Path("model.gguf")
    path.write_bytes(data + bytes(-len(data) % 32 + 32 * data.count(b".weight")))
    with suppress(LoadError):
        open_checkpoint(str(path), default_config={}).read_tokenizer().encode("a b")
    with suppress(LoadError):
        checkpoint = open_checkpoint(str(path))
        for tensor in checkpoint.tensors.values():
            assert tensor.view().shape == tensor.shape
        check_supported(checkpoint)


def _gguf_header(architecture, tokenizer):
    def text(value):
        return struct.pack("<Q", len(value.encode())) + value.encode()

    def entry(key, value):
        if isinstance(value, list):
            is_text = isinstance(value[0], str)
            items = map(text, value) if is_text else (struct.pack("<i", item) for item in value)
            return (
                text(key)
                + struct.pack("<IIQ", 9, 8 if is_text else 5, len(value))
                + b"".join(items)
            )
        if isinstance(value, str):
            return text(key) + struct.pack("<I", 8) + text(value)
        return text(key) + struct.pack("<II", 4, value)

    sizes = {"block_count": 1, "context_length": 8, "embedding_length": 2, "feed_forward_length": 4}
    sizes |= {"attention.head_count": 1, "attention.layer_norm_rms_epsilon": 1}
    vocabulary = {"model": tokenizer, "pre": "qwen2", "merges": ["a b"], "scores": [0, 1, 2, 3]}
    vocabulary |= {"tokens": ["<s>", "a", "b", "ab"], "token_type": [3, 1, 1, 1]}
    keys = {"general.architecture": architecture}
    keys |= {f"{architecture}.{key}": value for key, value in sizes.items()}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    names = ["token_embd.weight", "blk.0.attn_q.weight", "blk.0.ffn_norm.weight"]
    tensors = (
        text(name) + struct.pack("<IQQIQ", 2, 2, 4, 0, 32 * n) for n, name in enumerate(names)
    )
    start = b"GGUF" + struct.pack("<IQQ", 3, len(names), len(keys))
    return start + b"".join([*starmap(entry, keys.items()), *tensors])


def config(data):
    Path("config.json").write_bytes(data)
    with suppress(LoadError):
        check_supported(open_checkpoint("."))


def stops(data):
    """The first line holds the stops. A plain search of the whole text says what is right."""
    head, _, rest = data.decode(errors="replace").partition("\n")
    strings, pieces = [stop for stop in head.split(CUT) if stop], rest.split(CUT)
    text = "".join(pieces)
    ends = [(text.find(stop) + len(stop), -len(stop), stop) for stop in strings if stop in text]
    end, _, expected = min(ends, default=(len(text), 0, None))
    for keep_match in (False, True):
        matcher, output, found = StopMatcher(strings, keep_match=keep_match), "", None
        for piece in pieces:
            if found is None:
                sure, found = matcher.push(piece)
                output += sure
        wanted = text[: end if keep_match else end - len(expected or "")]
        assert (output + matcher.flush(), found) == (wanted, expected)


def detokenizer(data):
    pieces, decoder = data.split(CUT.encode()), Detokenizer(drop_first_space=False)
    texts, offsets = zip(*map(decoder.push, pieces), strict=True)
    text = "".join(texts) + decoder.flush()
    assert text == b"".join(pieces).decode(errors="replace")
    starts = [offset for offset, piece in zip(offsets, pieces, strict=True) if piece]
    assert all(0 <= a <= b <= len(text) for a, b in pairwise([0, *starts]))


_SERVE = CommandParser("serve", serve)


def flags(data):
    text = data.decode(errors="surrogateescape")
    for flag in ("--api-key", "--allowed-hosts", "--allowed-origins", "--max-body-size"):
        with suppress(UsageError):
            read = _SERVE.read([f"{flag}={text}"])
            assert read["service"].limits.max_body_bytes >= 1
            assert read["server"].api_keys == ((text,) if flag == "--api-key" else ())


def read_reply(reply_format, pieces, finish):
    reader = ReplyReader(reply_format, str)
    parts = [part for piece in pieces[:-1] for part in reader.push(piece, (), None)]
    return join_parts([*parts, *reader.push(pieces[-1], (), finish)])


def reply(data):
    """Reasoning and tool calls: how the text is cut may not change what is found."""
    pieces = data.decode(errors="replace").split(CUT)
    use = tool_use([{"function": {"name": name}} for name in "fg"], None, None)
    starts = [(None, False), *product(reasoning_formats(), (False, True))]
    finishes = (Finish.EOS_TOKEN, Finish.MAX_TOKENS)
    for (reasoning, is_open), calls, finish in product(starts, call_formats(), finishes):
        form = ReplyFormat(
            reasoning=reasoning, is_reasoning_open=is_open, calls=CallRules(calls, use)
        )
        whole = read_reply(form, ["".join(pieces)], finish)
        assert read_reply(form, pieces, finish) == whole, (form, finish, pieces)
        for part in whole if finish is Finish.EOS_TOKEN else ():
            assert not isinstance(part, CallPart) or isinstance(json.loads(part.text), dict)


def rows(data):
    """The commands' file readers."""
    for given in (None, *Format):
        with suppress(FileError):
            source = open_source("input", io.BytesIO(data), None)
            records = Records(source, given or guess_format(source, "text"), "text")
            survey(TextRows(records), records)


def saved_page(data):
    """The input spoils a sound file: two bytes change its length, and the rest flip its bits."""
    path, file = Path(f"{0:040x}.block"), PageFile(24)
    sound = bytes(file.seal(path.name))
    length = max(0, len(sound) + int.from_bytes(data[:2], signed=True))
    spoilt = bytearray(sound.ljust(length, b"\0")[:length])
    for at, flips in enumerate(data[2 : 2 + length]):
        spoilt[at] ^= flips
    path.write_bytes(spoilt)
    assert PageFile(24).read(path) == (spoilt == sound) == path.exists()


_COLOURS = {"resample": 3, "rescale_factor": 1, "mean": (0,) * 3, "std": (1,) * 3}
PROCESSORS = [
    IdeficsProcessor(longest_side=24, tile_side=8, tile_grid=2, splits=True, **_COLOURS),
    Gemma4Processor(row_side=6, max_rows=10, **_COLOURS),
    QwenProcessor(row_side=4, min_pixels=64, max_pixels=900, **_COLOURS),
]


def image(data):
    """The input is an image's file, or the JSON of a message that has images."""
    message = {"role": "user", "content": [{"type": "image", "image": data}]}
    with suppress(InvalidRequestError):
        if data.startswith(b"{"):
            message = parse_json_body(data, LIMITS)
        for processor in PROCESSORS:
            card = SimpleNamespace(image_processor=processor, context_len=10**6)
            parts = read_messages(chat_messages([message]))[0].images
            for each in ImageReader(card, LIMITS).lay_out(parts, None):
                sizes = [view.size for view in each.layout if isinstance(view, View)]
                assert [
                    pixels.shape[1::-1] for pixels in view_pixels(each.image, processor)
                ] == sizes


def _image_file(kind, mode):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new(mode, (5, 3), 7).save(file := io.BytesIO(), kind, exif=exif)
    return file.getvalue()


TARGETS = {
    target.__name__: target
    for target in (
        body,
        safetensors,
        gguf,
        config,
        stops,
        detokenizer,
        flags,
        reply,
        rows,
        saved_page,
        image,
    )
}

_SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 99}
_ROPES = [
    {"rope_type": kind, "factor": 2.0, "original_max_position_embeddings": 64}
    | {"low_freq_factor": 1, "high_freq_factor": 4, "beta_fast": 32, "beta_slow": 1}
    for kind in ("linear", "llama3", "yarn", "dynamic", "longrope")
]
SEEDS = {
    "body": [
        b'{"input": [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}, {"type": '
        b'"custom_tool_call", "call_id": "c", "name": "f", "input": "b"}], "tools": [{"type": '
        b'"namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}]}',
        b'{"max_tokens": 1, "system": "s", "tools": [{"name": "f"}], "messages": [{"role": '
        b'"assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]}]}',
        b'{"max_tokens": 1, "messages": [{"role": "user", "content": [{"type": "image", "source": '
        b'{"data": "AA"}}]}], "input": [{"role": "user", "content": [{"type": "input_image"}]}]}',
        b'{"prompt": [[1, 2]], "logit_bias": {"5": 1.5}, "stop": ["\\"]"], "logprobs": true}',
        b'{"messages": [{"role": "user", "content": "\\u00e9"}], "tools": [{}], "seed": 4.0}',
        b'{"state": ["a"], "questions": {"q": {"type": "score", "criteria": ["a", {}], "x": 1}}}',
        b'{"input": [{"role": "user", "content": "a"}], "questions": [{"type": "predicate"}]}',
        b'{"model_id": "m", "inputs": "a", "parameters": {"max_new_tokens": 2}}',
        '{"prompts": ["a"], "context": "a", "continuations": ["b"]}'.encode("utf-16"),
    ],
    "safetensors": [
        b'{"w": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}}',
        b'{"w": {"dtype": "BF16", "shape": [0, 4294967296, 429496729], "data_offsets": [2, 2]}}',
    ],
    "gguf": [
        *(_gguf_header(architecture, "gpt2") for architecture in ARCHITECTURES),
        *(_gguf_header("llama", tokenizer) for tokenizer in ("llama", "t5", "gemma4")),
    ],
    "config": [
        *(json.dumps({"model_type": kind, **_SIZES}).encode() for kind in FAMILIES),
        *(json.dumps({"model_type": "llama", "rope_scaling": rope}).encode() for rope in _ROPES),
    ],
    "image": [
        *(_image_file(kind, "RGB") for kind in ("JPEG", "WEBP", "GIF", "BMP", "PPM", "AVIF")),
        *(_image_file(kind, mode) for kind in ("PNG", "TIFF") for mode in ("RGBA", "P", "I;16")),
        b'{"role": "user", "content": "a", "images": ["UDYgMSAxIDI1NSByZ2I="]}',
        b'{"role": "tool", "content": [{"type": "image_url", "image_url": {"url": '
        b'"data:image/png;base64,UDYgMSAxIDI1NSByZ2I=", "detail": "low"}}]}',
    ],
    "saved_page": [bytes(66), b"\xff\xff"],
    "stops": [b"abc~bc~cab\nxa~bab~cab"],
    "detokenizer": [b"a\xf0\x9f~\x98~\x80 \xe2~b"],
    "flags": [b"1.5GiB", b'["https://a.example:443"]', b"a.example,[::1]:80"],
    "reply": [
        b'<think>a\n</th~ink>\nb <tool~_call>{"name": "f", "argu~ments": {"a": 1}}\n</tool_call>',
        b'<|python_tag|>{"name": "g", "parameters": {"a": "}"}}~; {"name": "f", "parameters": {}}',
    ],
    "rows": [
        b'id,text\r\n1,"a\nb"\r\n',
        b'{"text": "a"}\n',
        b'[{"text": "a"}]',
        b"text\tb\na\t1\n",
    ],
}
WORDS = [
    *("null", "true", "1e999", "1e-300", "NaN", "9" * 19, "9" * 400, "\\ud800", "[]", "{}", "```"),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", '"text"', "\ufeff"),
    *sorted({f'"{name}":' for model in BODIES for name in model.model_fields}),
]
