"""The units that may follow a number in an answer, and how two of them compare."""

import re
from collections import Counter
from fractions import Fraction
from itertools import chain
from typing import NamedTuple


class Measure(NamedTuple):
    """A multiple of a product of base units, each with its power."""

    size: Fraction
    dimensions: tuple[tuple[str, int], ...]


Unit = tuple[Measure, ...]  # Its factors as written: km/h has two.

# Each row has the spellings, the size, the base units, and the metric prefixes that the first spelling may take.
_TABLE = """
m meter metre | 1 | m
km kilometer kilometre 千米 公里 | 1e3 | m
dm decimeter decimetre | 1e-1 | m
cm centimeter centimetre 厘米 | 1e-2 | m
mm millimeter millimetre | 1e-3 | m
μm um micron micrometer micrometre | 1e-6 | m
nm nanometer nanometre | 1e-9 | m
Å angstrom | 1e-10 | m
in inch inches | 0.0254 | m
ft foot feet | 0.3048 | m
yd yard | 0.9144 | m
mi mile | 1609.344 | m
L l liter litre | 1e-3 | m m m
mL ml cc milliliter millilitre | 1e-6 | m m m
gal gallon | 0.003785411784 | m m m
kg kilogram 千克 | 1 | kg
g gm gram | 1e-3 | kg
mg milligram | 1e-6 | kg
μg microgram | 1e-9 | kg
lb pound | 0.45359237 | kg
oz ounce | 0.028349523125 | kg
s sec second | 1 | s
ms millisecond | 1e-3 | s
μs microsecond | 1e-6 | s
ns nanosecond | 1e-9 | s
min minute 分钟 | 60 | s
h hr hour 小时 | 3600 | s
day | 86400 | s
week | 604800 | s
month | 1 | month
yr year | 12 | month
mph | 0.44704 | m /s
kph kmh kmph | 5/18 | m /s
Hz hertz | 1 | /s | k M G T
rpm | 1/60 | /s
N newton | 1 | kg m /s /s | k
Pa pascal | 1 | kg /m /s /s | k M G
atm | 101325 | kg /m /s /s
mmHg | 133.322387415 | kg /m /s /s
J joule | 1 | kg m m /s /s | k M
Wh | 3600 | kg m m /s /s | k M
erg | 1e-7 | kg m m /s /s
W watt | 1 | kg m m /s /s /s | m k M G
eV | 1 | eV | k M G
V volt | 1 | V | m k
A amp ampere | 1 | A | μ m
Ω ohm | 1 | V /A | k M
dB decibel | 1 | dB
byte | 1 | byte
kB KB kilobyte | 1e3 | byte
MB megabyte | 1e6 | byte
GB gigabyte | 1e9 | byte
TB terabyte | 1e12 | byte
Mbps | 125000 | byte /s
mol mole | 1 | mol
K kelvin | 1 | K
C celsius | 1 | C | μ
F fahrenheit | 1 | F | μ p
° deg degree 度 | 1 | degree
% percent pct | 1/100 |
$ USD dollar | 1 | money
€ EUR euro | 1 | money
¢ cent | 1/100 | money
"""
_PREFIXES = {"p": -12, "μ": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12}  # Powers of ten.
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALES |= {"lakh": 10**5, "crore": 10**7, "万": 10**4, "亿": 10**8}


def _measures() -> dict[str, Measure]:
    measures: dict[str, Measure] = {}
    for row in _TABLE.strip().splitlines():
        names, (size,), bases, *prefixes = (cell.split() for cell in row.split("|"))
        powers = tuple((base.lstrip("/"), -1 if base.startswith("/") else 1) for base in bases)
        measures |= dict.fromkeys(names, Measure(Fraction(size), powers))
        for prefix in chain(*prefixes):
            measures[prefix + names[0]] = Measure(Fraction(size) * Fraction(10) ** _PREFIXES[prefix], powers)
    has_plural = [name for name in measures if len(name) > 2 or name in ("lb", "hr", "kg", "yr", "km", "cm")]
    return measures | {f"{name}s": measures[name] for name in has_plural}


_MEASURES = _measures()
PERCENT: Unit = (_MEASURES["%"],)
DEGREE: Unit = (_MEASURES["°"],)
_NAME = "|".join(
    f"(?i:{name})" if len(name) > 3 else re.escape(name) for name in sorted(_MEASURES, key=len, reverse=True)
)
_FACTOR = re.compile(
    rf"\s*(?:(?P<over>/|per\b)|\\cdot|\*)?\s*(?:(?P<shape>{'|'.join(_POWERS)})\.?\s+)?"
    rf"(?!in [A-Za-z])(?P<name>{_NAME})(?:(?<![A-Za-z])|(?![A-Za-z]))"
    r"(?:\s*\^\s*\{?\s*(?P<power>-?\d)\}?|\s+(?P<raised>squared|cubed))?"
)


def read_unit(text: str, start: int = 0) -> tuple[Unit, int]:
    """Return the known unit that stands at `start`, which may be empty, and where it ends."""
    factors: list[Measure] = []
    while found := _FACTOR.match(text, start):
        size, dimensions = _MEASURES.get(found["name"]) or _MEASURES[found["name"].casefold()]
        power = int(found["power"] or _POWERS.get(found["shape"]) or {"squared": 2, "cubed": 3}.get(found["raised"], 1))
        power *= -1 if found["over"] else 1
        factors.append(Measure(size**power, tuple((base, exponent * power) for base, exponent in dimensions)))
        start = found.end()
    return tuple(factors), start


def conversion(source: Unit, target: Unit) -> Fraction | None:
    """Return the number of `target` in one `source`, or None if they measure different things."""
    shared = min(len(source), len(target))
    if source[:shared] == target[:shared]:  # "Dollars" may stand for "dollars per day", and no unit for any.
        return Fraction(1)
    (size, dimensions), (other_size, other_dimensions) = _product(source), _product(target)
    return size / other_size if dimensions == other_dimensions else None


def _product(unit: Unit) -> Measure:
    size, powers = Fraction(1), Counter[str]()
    for factor in unit:
        size *= factor.size
        for base, power in factor.dimensions:
            powers[base] += power
    return Measure(size, tuple(sorted(item for item in powers.items() if item[1])))
