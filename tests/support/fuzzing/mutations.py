"""Seeded mutations of synthetic files, from single bytes up to their structure."""

import re
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

import numpy as np

_EXTREME_NUMBERS = [0, 1, -1, 2, 0.5, -0.0, 255, 65_536, 2**31, 2**32, 2**63, -(2**63), 10**30]
_EXTREME_NUMBERS += [1e-320, 1e18, 1e308, -1e308, float("inf"), float("-inf"), float("nan")]
_EXTREME_STRINGS = [
    *map(str, _EXTREME_NUMBERS),
    "9" * 400,
    "9" * 5000,
    "1.2.3",
    "1,5",
    "1,000",
    "0x10",
    "1_0",
]
_EXTREME_STRINGS += [
    *"\"'.,;:|-+#%&*!?@[]{}()<>/\\\t\r\n\0 ",
    "",
    "..",
    "../a",
    "NA",
    "null",
    "true",
]
_EXTREME_STRINGS += [
    "٣",
    "²",
    "é",
    "İ",
    "\ufeff",
    "\u2028",
    "\x85",
    "\x1c",
    "a" * 300,
    "a " * 20_000,
]
_EXTREME_STRINGS += ["{video}", "{frame}", "{observer}", "{number}", "**", "[" * 2000, "^x$"]
_EXTREME_STRINGS += ["&a ", "*a", "<<: ", "? ", "!!binary ", "!!set ", "!!bool ", "!!omap ", "---"]
_TOKEN = re.compile(rb"[\w.]+|\W")
_DTYPES = ["u1", "i1", "i2", "u2", "i8", "u8", "f4", "f8", "c16", "?", "U3", "O"]


class PackedValue(NamedTuple):
    """A value and the function that serializes it. Mutation can precede or follow packing."""

    value: Any
    pack: Callable[[Any], Any]


def pack_value(value: Any) -> Any:
    if isinstance(value, PackedValue):
        return pack_value(value.pack(pack_value(value.value)))
    if isinstance(value, dict):
        return {key: pack_value(item) for key, item in value.items()}
    return list(map(pack_value, value)) if isinstance(value, list) else value


def mutate_value(value: Any, rng: Random) -> Any:
    """Return a copy with one mutation. Packing it may fail, because formats restrict values."""
    if isinstance(value, PackedValue):
        if rng.random() < 0.8:
            return PackedValue(mutate_value(value.value, rng), value.pack)
        return mutate_value(value.pack(pack_value(value.value)), rng)
    if isinstance(value, bytes):
        is_text = b"\0" not in value[:600]
        mutators = [_mutate_bytes]
        if is_text:
            mutators += [_mutate_tokens, _mutate_tokens, _mutate_lines, _mutate_column]
        return rng.choice(mutators)(value, rng)
    if rng.random() < 0.05:
        return _choose_any_value(rng)
    if isinstance(value, dict) and value:
        return _mutate_dict(value, rng)
    if isinstance(value, list) and value:
        if rng.random() < 0.3:
            return _reorder_items(value, rng)
        index = rng.randrange(len(value))
        return [*value[:index], mutate_value(value[index], rng), *value[index + 1 :]]
    if isinstance(value, np.ndarray) and value.size:
        return _mutate_array(value, rng)
    if isinstance(value, str):
        return _mutate_tokens(value.encode(), rng).decode(errors="replace")
    return rng.choice(_EXTREME_NUMBERS)


def _choose_any_value(rng: Random) -> Any:
    number, word = rng.choice(_EXTREME_NUMBERS), rng.choice(_EXTREME_STRINGS)
    others = [None, True, [], {}, [[]], np.zeros(0), np.ones((2, 3))]
    return rng.choice([number, word, [number], [word, word], {word: number}, *others])


def _mutate_dict(entries: dict[Any, Any], rng: Random) -> dict[Any, Any]:
    key, other = rng.choices(list(entries), k=2)
    if rng.random() < 0.85:
        return entries | {key: mutate_value(entries[key], rng)}
    rest = {name: value for name, value in entries.items() if name != key}
    renamed = {mutate_value(key, rng): entries[key]}
    return rng.choice([rest, rest | renamed, entries | renamed, entries | {key: entries[other]}])


def _reorder_items(items: list[Any], rng: Random) -> list[Any]:
    start = rng.randrange(len(items))
    stop = start + rng.choice([1, 1, 1, 2, 5, len(items)])
    selected, rest, destination = (
        items[start:stop],
        items[:start] + items[stop:],
        rng.randrange(len(items)),
    )
    changed = rng.choice([[], selected[::-1], selected * 2, selected * 20])
    moved, copied = (
        rest[:destination] + selected + rest[destination:],
        items[:destination] + selected + items[destination:],
    )
    return rng.choice([moved, copied, *[items[:start] + changed + items[stop:]] * 3])


def _mutate_bytes(content: bytes, rng: Random) -> bytes:
    # Favor the start and end of the file, where headers and indexes are.
    edge_distance = min(len(content), int(rng.expovariate(1 / 150)))
    index = rng.choice(
        [edge_distance, len(content) - edge_distance, *[rng.randint(0, len(content))] * 2]
    )
    size = rng.choice([1, 1, 2, 4, 4, 8])
    number = rng.choice([0, 1, rng.randrange(20), 2 ** (8 * size - 1) - 1, 2 ** (8 * size) - 1])
    written = number.to_bytes(size, rng.choice(["little", "big"]))
    flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in content[index : index + 1])
    new, replaced_count = rng.choice(
        [
            *[(written, size), (flipped, 1), (rng.randbytes(size), size)] * 3,
            (rng.randbytes(size), 0),
            (b"", size),
            (b"", len(content)),
            (content[rng.randint(0, index) : index], 0),
        ]
    )
    return content[:index] + new + content[index + replaced_count :]


def _choose_token(tokens: list[bytes], rng: Random) -> bytes:
    return rng.choice(
        [
            rng.choice(tokens),
            *(str(rng.choice(pool)).encode() for pool in (_EXTREME_STRINGS, _EXTREME_NUMBERS)),
        ]
    )


def _mutate_tokens(content: bytes, rng: Random) -> bytes:
    tokens = _TOKEN.findall(content) or [b""]
    # Sample among distinct tokens too, because numbers far outnumber keywords.
    old = rng.choice(rng.choice([tokens, list(dict.fromkeys(tokens))]))
    indices = [n for n, token in enumerate(tokens) if token == old]
    word = _choose_token(tokens, rng)
    new = rng.choice([word, word, word, old + word, word + old, b""])
    for index in indices if rng.random() < 0.25 and len(word) < 500 else [rng.choice(indices)]:
        tokens[index] = new
    return b"".join(tokens)


def _mutate_lines(content: bytes, rng: Random) -> bytes:
    end = rng.choice([b"\n"] * 8 + [b"\r\n", b"\r"])
    return end.join(_reorder_items(content.split(b"\n"), rng))


def _mutate_column(content: bytes, rng: Random) -> bytes:
    """Write one value into the same column of many lines."""
    lines = [re.split(rb"([,;\t ])", line) for line in content.split(b"\n")]
    index, word = rng.randrange(0, len(rng.choice(lines)), 2), _choose_token([b""], rng)[:500]
    for cells in lines[rng.choice([1, rng.randrange(len(lines))]) :]:
        if index < len(cells):
            cells[index] = word
    return b"\n".join(map(b"".join, lines))


def _mutate_array(array: np.ndarray, rng: Random) -> np.ndarray:
    if rng.random() < 0.4:
        shapes = [array.T, array.ravel(), array[None], array[..., None].repeat(2, -1)]
        parts = [array[:0], array[:1], array[1:], array[..., :0], array[..., :1], array[..., 1:]]
        return rng.choice([*shapes, *parts, array.astype(rng.choice(_DTYPES))])
    changed = array.astype(rng.choice([array.dtype, np.float64]))
    index = tuple(rng.choice([slice(None), rng.randrange(side)]) for side in array.shape)
    changed[index] = rng.choice(_EXTREME_NUMBERS)
    return changed
