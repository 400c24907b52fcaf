"""Triton kernels for attention over the paged KV cache, whose layout `engines/native/kv_cache.py` describes."""

# Triton would read Python annotations of a kernel's arguments as Triton types.
# mypy: disable-error-code=no-untyped-def

import torch
import triton
import triton.language as tl
from torch import Tensor

from pawl.components.kernels.attention_hook import LayerRule

_MOST_SPLITS = 16
_PROGRAMS = 512  # A few for each multiprocessor. With fewer tokens and heads than this, the pages are split.
_SHARED_BYTES = 64 << 10  # For pages that are fetched ahead.
_UNLIMITED = 1 << 30


def store_and_attend(
    query: Tensor, key: Tensor, value: Tensor, rule: LayerRule, addresses: Tensor, locations: Tensor, page_tokens: int
) -> Tensor:
    """Cache the keys and values, and attend. `addresses` points to the layer's keys, its values and the block table."""
    (heads, tokens, key_width), (key_heads, _, value_width) = query.shape, value.shape
    query, key, value = (x.to(value.dtype).transpose(0, 1) for x in (query, key, value))
    query, key, value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key, value))
    sizes = {"KEY_HEADS": key_heads, "PAGE": page_tokens, "KEY_WIDTH": key_width, "VALUE_WIDTH": value_width}
    sizes |= {"KEY_BLOCK": _block(key_width), "VALUE_BLOCK": _block(value_width)}
    located = addresses, locations, locations.stride(0)
    # Storing is a separate kernel, because the tokens of one sequence read each other's keys.
    _store[tokens, key_heads](key, *key.stride()[:2], value, *value.stride()[:2], *located, **sizes)

    splits = min(_MOST_SPLITS, triton.cdiv(_PROGRAMS, tokens * key_heads))
    parts = query.new_empty(tokens, heads, splits, value_width, dtype=torch.float32)
    log_sums, output = parts.new_empty(tokens, heads, splits), query.new_empty(tokens, heads, value_width)
    page_bytes = page_tokens * (sizes["KEY_BLOCK"] + sizes["VALUE_BLOCK"]) * value.itemsize
    _attend[tokens, key_heads, splits](
        query,
        *query.stride()[:2],
        parts,
        log_sums,
        *located,
        float(rule.scale),
        float(rule.softcap or 1),
        min(rule.window or _UNLIMITED, _UNLIMITED),
        min(rule.chunk or _UNLIMITED, _UNLIMITED),
        **sizes,
        GROUP=heads // key_heads,
        GROUP_BLOCK=_block(heads // key_heads),
        IS_CAPPED=rule.softcap is not None,
        num_stages=1 + min(2, _SHARED_BYTES // page_bytes),
    )
    widths = value_width, sizes["VALUE_BLOCK"], _MOST_SPLITS
    _combine[(tokens * heads,)](parts, log_sums, rule.sinks, output, splits, heads, *widths)
    return output


def _block(size: int) -> int:
    """Round a size up to what `tl.dot` takes: a power of two, at least 16."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def _open(addresses, like):
    """Return pointers to the keys, the values and the block table. torch aligns allocations, allowing wide loads."""
    keys = tl.multiple_of(tl.load(addresses).to(tl.pointer_type(like.dtype.element_ty)), 16)
    values = tl.multiple_of(tl.load(addresses + 1).to(tl.pointer_type(like.dtype.element_ty)), 16)
    return keys, values, tl.load(addresses + 2).to(tl.pointer_type(tl.int64))


@triton.jit
def _read_location(location, PAGE: tl.constexpr):
    """Return a token's start in the table, its prompt's length, the empty slots after the prompt, and its slot."""
    prompt_length, age = tl.load(location + 1).to(tl.int32), tl.load(location + 2).to(tl.int32)
    gap = tl.cdiv(prompt_length, PAGE) * PAGE - prompt_length
    return tl.load(location), prompt_length, gap, prompt_length + gap + age


@triton.jit(do_not_specialize=["location_stride"])
def _store(
    key,
    key_stride,
    key_head_stride,
    value,
    value_stride,
    value_head_stride,
    addresses,
    locations,
    location_stride,
    KEY_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):
    token, head = tl.program_id(0), tl.program_id(1)
    keys, values, table = _open(addresses, value)
    start, _, _, slot = _read_location(locations + token * location_stride, PAGE)
    tile, offset = tl.load(table + start + slot // PAGE) * KEY_HEADS + head, slot % PAGE

    key_dims, value_dims = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    new_key = tl.load(key + token * key_stride + head * key_head_stride + key_dims, key_dims < KEY_WIDTH)
    tl.store(keys + (tile * KEY_WIDTH + key_dims) * PAGE + offset, new_key, key_dims < KEY_WIDTH)
    new_value = tl.load(value + token * value_stride + head * value_head_stride + value_dims, value_dims < VALUE_WIDTH)
    tl.store(values + (tile * PAGE + offset) * VALUE_WIDTH + value_dims, new_value, value_dims < VALUE_WIDTH)


@triton.jit(do_not_specialize=["location_stride", "window", "chunk"])
def _attend(
    query,
    query_stride,
    query_head_stride,
    parts,
    log_sums,
    addresses,
    locations,
    location_stride,
    scale,
    softcap,
    window,
    chunk,
    KEY_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    IS_CAPPED: tl.constexpr,
):
    """Attend for one token's query heads that share a key head, over one split of the pages that the token sees."""
    token, key_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    keys, values, table = _open(addresses, query)
    start, prompt_length, gap, slot = _read_location(locations + token * location_stride, PAGE)
    oldest = tl.maximum(slot - gap - window + 1, (slot - gap) // chunk * chunk)
    oldest += tl.where(oldest >= prompt_length, gap, 0)
    end = slot // PAGE + 1
    per_split = tl.cdiv(end - oldest // PAGE, splits)
    first = oldest // PAGE + split * per_split

    members, offsets = tl.arange(0, GROUP_BLOCK), tl.arange(0, PAGE)
    key_dims, value_dims = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    heads, is_member = key_head * GROUP + members, members < GROUP
    query_cells = query + token * query_stride + heads[:, None] * query_head_stride + key_dims[None, :]
    queries = tl.load(query_cells, is_member[:, None] & (key_dims < KEY_WIDTH)[None, :], 0.0)
    key_cells = key_dims[:, None] * PAGE + offsets[None, :]
    value_cells = offsets[:, None] * VALUE_WIDTH + value_dims[None, :]

    peak = tl.full([GROUP_BLOCK], -float("inf"), tl.float32)
    total, mixed = tl.zeros([GROUP_BLOCK], tl.float32), tl.zeros([GROUP_BLOCK, VALUE_BLOCK], tl.float32)
    for number in range(first, tl.minimum(first + per_split, end)):  # Each has a visible key, so the peak is finite.
        tile = tl.load(table + start + number) * KEY_HEADS + key_head
        page_keys = tl.load(keys + tile * (KEY_WIDTH * PAGE) + key_cells, (key_dims < KEY_WIDTH)[:, None], 0.0)
        scores = tl.dot(queries, page_keys, input_precision="ieee") * scale
        if IS_CAPPED:
            scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap
        slots = number * PAGE + offsets
        visible = (slots >= oldest) & (slots <= slot) & ((slots < prompt_length) | (slots >= prompt_length + gap))
        scores = tl.where(visible[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fading = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        page_values = tl.load(
            values + tile * (PAGE * VALUE_WIDTH) + value_cells, (value_dims < VALUE_WIDTH)[None, :], 0.0
        )
        mixed = tl.dot(weights.to(page_values.dtype), page_values, mixed * fading[:, None], input_precision="ieee")
        peak, total = new_peak, total * fading + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)  # A split with no page gives zeros, with a log-sum of minus infinity.
    rows = (token * (KEY_HEADS * GROUP) + heads) * splits + split
    tl.store(log_sums + rows, peak + tl.log(total), is_member)
    part_cells = parts + rows[:, None] * VALUE_WIDTH + value_dims[None, :]
    tl.store(part_cells, mixed / total[:, None], is_member[:, None] & (value_dims < VALUE_WIDTH)[None, :])


@triton.jit(do_not_specialize=["splits"])
def _combine(
    parts,
    log_sums,
    sinks,
    output,
    splits,
    HEADS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
):
    row, own, dims = tl.program_id(0), tl.arange(0, SPLIT_BLOCK), tl.arange(0, VALUE_BLOCK)
    sums = tl.load(log_sums + row * splits + own, own < splits, -float("inf"))
    weights = tl.exp(sums - tl.max(sums, 0))
    cells = parts + (row * splits + own)[:, None] * VALUE_WIDTH + dims[None, :]
    mixed = tl.load(cells, (own < splits)[:, None] & (dims < VALUE_WIDTH)[None, :], 0.0)
    total = tl.sum(weights, 0)
    if sinks is not None:  # If this overflows, the sink takes all the weight, and the result is rightly 0.
        total += tl.exp(tl.load(sinks + row % HEADS).to(tl.float32) - tl.max(sums, 0))
    result = tl.sum(mixed * weights[:, None], 0) / total
    tl.store(output + row * VALUE_WIDTH + dims, result.to(output.dtype.element_ty), dims < VALUE_WIDTH)
