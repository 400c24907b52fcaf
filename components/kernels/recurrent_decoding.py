"""Triton kernels for recurrent layers over the state cache, whose layout `engines/native/state_cache.py` describes."""

# Triton would read Python annotations of a kernel's arguments as Triton types.
# mypy: disable-error-code=no-untyped-def

import triton
import triton.language as tl
from torch import Tensor

from pawl.components.kernels.recurrence import RecurrentInputs, RecurrentLayer

_NORM_EPSILON = tl.constexpr(1e-6)
_CHANNEL_BLOCK = 512
_STATE_CELLS = 4096  # A program keeps this much of a head's state in its registers.


def list_and_read(
    layer: RecurrentLayer, inputs: RecurrentInputs, addresses: Tensor, places: Tensor, most_recent: int
) -> Tensor:
    """List the tokens in their slots, and return their outputs [tokens, heads, value width].

    `addresses` points to the four parts of the layer's `Slots`. A token's row of `places` has the number of recent
    tokens before it, and its slot. The tokens of one slot are consecutive, except for idle ones.
    """
    shape, tokens = layer.shape, len(places)
    channels = inputs.channels if inputs.channels.stride(1) == 1 else inputs.channels.contiguous()
    mixed, located = channels.new_empty(channels.shape), (addresses, places, places.stride(0))
    _convolve[tokens, triton.cdiv(shape.channels, _CHANNEL_BLOCK)](
        channels,
        channels.stride(0),
        layer.conv_weight.contiguous(),
        layer.conv_bias,
        mixed,
        *located,
        CHANNELS=shape.channels,
        TAPS=shape.taps,
        RECENT=most_recent,
        BLOCK=_CHANNEL_BLOCK,
    )

    output, key_block = mixed.new_empty(tokens, shape.heads, shape.value_width), triton.next_power_of_2(shape.key_width)
    value_block = min(triton.next_power_of_2(shape.value_width), max(16, _STATE_CELLS // key_block))
    _scan[tokens, shape.heads, triton.cdiv(shape.value_width, value_block)](
        *shape.split(mixed),
        inputs.time_step.contiguous(),
        inputs.strength.contiguous(),
        layer.decay_rate,
        layer.skip,
        output,
        *located,
        CHANNELS=shape.channels,
        HEADS=shape.heads,
        KEY_HEADS=shape.key_heads,
        KEY_WIDTH=shape.key_width,
        VALUE_WIDTH=shape.value_width,
        RECENT=most_recent,
        KEY_BLOCK=key_block,
        VALUE_BLOCK=value_block,
        RECENT_BLOCK=triton.next_power_of_2(most_recent),
        IS_DELTA=shape.is_delta,
    )
    return output


@triton.jit
def _is_in_slot(places, place_stride, tokens, slot):
    """Return whether each of these tokens is in the row and belongs to the sequence that has the slot."""
    is_in_row = (tokens >= 0) & (tokens < tl.num_programs(0))
    return (tl.load(places + tokens * place_stride + 1, is_in_row, 0) == slot) & (slot != 0)


@triton.jit
def _open(address, WIDTH: tl.constexpr):
    """Return a pointer to float32 rows of some width. Aligned rows allow wide loads."""
    pointer = tl.load(address).to(tl.pointer_type(tl.float32))
    if WIDTH % 4 == 0:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit(do_not_specialize=["place_stride"])
def _convolve(
    channels,
    channel_stride,
    weight,
    bias,
    mixed,
    addresses,
    places,
    place_stride,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    RECENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, own = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    recent, slot = tl.load(places + token * place_stride), tl.load(places + token * place_stride + 1)
    window = tl.load(addresses + 3).to(tl.pointer_type(channels.dtype.element_ty))
    window, is_real = window + (slot * (TAPS - 1 + RECENT) + recent) * CHANNELS + own, own < CHANNELS
    newest = tl.load(channels + token * channel_stride + own, is_real, 0.0)
    tl.store(window + (TAPS - 1) * CHANNELS, newest, is_real)

    total = newest.to(tl.float32) * tl.load(weight + own * TAPS + TAPS - 1, is_real, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS - 1):
        earlier = token - (TAPS - 1 - tap)
        if _is_in_slot(places, place_stride, earlier, slot):  # Its program may not have stored it yet.
            seen = tl.load(channels + earlier * channel_stride + own, is_real, 0.0)
        else:
            seen = tl.load(window + tap * CHANNELS, is_real, 0.0)
        total += seen.to(tl.float32) * tl.load(weight + own * TAPS + tap, is_real, 0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + own, is_real, 0.0).to(tl.float32)
    tl.store(mixed + token * CHANNELS + own, (total * tl.sigmoid(total)).to(mixed.dtype.element_ty), is_real)


@triton.jit
def _read(reader, state, state_fade, keys, values, fades):
    """Return `reader @ S`, where S is the faded state and what the recent tokens have added to it."""
    overlaps = tl.sum(keys * reader[None, :], 1) * fades
    return tl.sum(state * reader[:, None], 0) * state_fade + tl.sum(values * overlaps[:, None], 0)


@triton.jit(do_not_specialize=["place_stride"])
def _scan(
    queries,
    new_keys,
    new_values,
    time_steps,
    strengths,
    decay_rate,
    skip,
    output,
    addresses,
    places,
    place_stride,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    RECENT: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    RECENT_BLOCK: tl.constexpr,
    IS_DELTA: tl.constexpr,
):
    """Read a sequence's tokens in order, for some of one head's values. The program of its first token does all."""
    first, head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    recent, slot = tl.load(places + first * place_stride), tl.load(places + first * place_stride + 1)
    if _is_in_slot(places, place_stride, first - 1, slot):
        return
    key_dims, value_dims = tl.arange(0, KEY_BLOCK), part * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    is_key, is_value, entries = key_dims < KEY_WIDTH, value_dims < VALUE_WIDTH, tl.arange(0, RECENT_BLOCK)
    key_head, is_listed = head // (HEADS // KEY_HEADS), entries < recent
    memory = _open(addresses, VALUE_WIDTH) + (slot * HEADS + head) * ((KEY_WIDTH + RECENT) * VALUE_WIDTH) + value_dims
    listed_keys = _open(addresses + 1, KEY_WIDTH) + (slot * KEY_HEADS + key_head) * (RECENT * KEY_WIDTH) + key_dims
    listed_fades = _open(addresses + 2, 1) + ((slot * (1 + RECENT) + recent) * HEADS + head) * (1 + RECENT)

    state = tl.load(memory[None, :] + key_dims[:, None] * VALUE_WIDTH, is_key[:, None] & is_value[None, :], 0.0)
    value_cells = memory[None, :] + (KEY_WIDTH + entries)[:, None] * VALUE_WIDTH
    values = tl.load(value_cells, is_listed[:, None] & is_value[None, :], 0.0)
    keys = tl.load(listed_keys[None, :] + entries[:, None] * KEY_WIDTH, is_listed[:, None] & is_key[None, :], 0.0)
    state_fade, fades = tl.load(listed_fades), tl.load(listed_fades + 1 + entries, is_listed, 0.0)

    for offset in range(1 + tl.sum(_is_in_slot(places, place_stride, first + 1 + entries, slot).to(tl.int32), 0)):
        token, entry = first + offset, recent + offset
        query = tl.load(queries + token * CHANNELS + key_head * KEY_WIDTH + key_dims, is_key, 0.0).to(tl.float32)
        key = tl.load(new_keys + token * CHANNELS + key_head * KEY_WIDTH + key_dims, is_key, 0.0).to(tl.float32)
        value = tl.load(new_values + token * CHANNELS + head * VALUE_WIDTH + value_dims, is_value, 0.0).to(tl.float32)
        decay = tl.exp(tl.load(decay_rate + head) * tl.load(time_steps + token * HEADS + head))
        state_fade, fades, written = state_fade * decay, fades * decay, value
        if IS_DELTA:
            query *= tl.rsqrt((tl.sum(query * query, 0) + _NORM_EPSILON) * KEY_WIDTH)
            key *= tl.rsqrt(tl.sum(key * key, 0) + _NORM_EPSILON)
            written -= _read(key, state, state_fade, keys, values, fades)
        written *= tl.load(strengths + token * HEADS + head)

        is_own = entries == entry
        keys, fades = tl.where(is_own[:, None], key[None, :], keys), tl.where(is_own, 1.0, fades)
        values = tl.where(is_own[:, None], written[None, :], values)
        result = _read(query, state, state_fade, keys, values, fades)
        if skip is not None:
            result += value * tl.load(skip + head).to(tl.float32)
        cells = output + (token * HEADS + head) * VALUE_WIDTH + value_dims
        tl.store(cells, result.to(output.dtype.element_ty), is_value)

        tl.store(memory + (KEY_WIDTH + entry) * VALUE_WIDTH, written, is_value)
        if part == 0:
            tl.store(listed_keys + entry * KEY_WIDTH, key, is_key & (head % (HEADS // KEY_HEADS) == 0))
            next_fades = listed_fades + (1 + offset) * (HEADS * (1 + RECENT))
            tl.store(next_fades, state_fade)
            tl.store(next_fades + 1 + entries, fades, entries < RECENT)
