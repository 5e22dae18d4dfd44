"""Follows one thread through a kernel's machine code for sm_90, and counts what it issues.

Only integers and predicates are computed, which is all that decides the kernels' branches. What
comes from memory or from floating-point arithmetic reads as 0.
"""

import functools
import math
import re
import struct
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

WORD = 0xFFFFFFFF
_PARAMETERS = 0x210  # Their place in the bank of constants.
_LINE = re.compile(
    r"/\*([0-9a-f]{4,})\*/\s+(?:@(!?U?P\w)\s+)?([\w.]+)\s*([^;]*);.*\n\s*/\* (0x[0-9a-f]{16})"
)
_is_predicate = re.compile(r"!?U?P[T\d]$").match
_ARITHMETIC = {"FADD", "FMUL", "FFMA", "FSETP", "FSEL", "FMNMX", "DADD", "DMUL", "DFMA"}
_DATA = {*_ARITHMETIC, "LDG", "LDS", "LDSM", "LDL", "SHFL", "F2F", "F2FP", "I2FP", "FCHK", "HADD2"}
_WITHOUT_RESULT = ("ST", "BAR", "BSSY", "BSYNC", "NOP", "WARPSYNC", "DEPBAR", "YIELD", "ENDCOLL")


class Instruction(NamedTuple):
    guard: str
    name: str
    suffixes: list[str]
    operands: list[str]
    sets: int
    """The scoreboard that its result holds until it arrives."""
    waits: int
    """A bit for each scoreboard that it waits for."""

    @property
    def bytes_moved(self):
        sizes = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}
        return next((sizes[suffix] for suffix in self.suffixes if suffix in sizes), 4)


@functools.cache
def parse(listing):
    """The instructions of one function of `cuobjdump -sass`, by address."""
    code = {}
    for address, guard, opcode, text, upper_half in _LINE.findall(listing):
        name, *suffixes = opcode.split(".")
        operands = text.replace(".reuse", "").replace(",", " ").split()
        control = int(upper_half, 16) >> 41
        code[int(address, 16)] = Instruction(
            guard or "PT", name, suffixes, operands, control >> 5 & 7, control >> 11 & 63
        )
    return code


def _signed(value, bits=32):
    return value - (value >> (bits - 1) << bits)


def _recast(value, given, wanted):
    return struct.unpack(wanted, struct.pack(given, value))[0]


def _look_up(table, a, b, c):
    rows = (row for row in range(8) if table >> row & 1)
    terms = ((a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows)
    return functools.reduce(int.__or__, terms, 0)


@functools.cache
def _after(register, count):
    return re.sub(r"\d+$", lambda number: str(int(number[0]) + count), register)


class Thread:
    """Each upper-case method is an instruction, and returns its results."""

    def __init__(self, parameters, threads, block, thread):
        self.constants = struct.pack("I", threads).ljust(_PARAMETERS, b"\0") + parameters
        self.values = {"SR_TID.X": thread, "SR_CTAID.X": block, "SR_LANEID": thread % 32}
        self.values |= {"PT": 1, "UPT": 1}
        self.suffixes = []

    def read(self, operand):
        if operand[0] == "!":
            return 1 - self.read(operand[1:])
        if operand[0] == "~":
            return self.read(operand[1:]) ^ WORD
        if operand[0] == "-":  # Not reduced, so that a subtraction's carry comes out.
            return (self.read(operand[1:]) ^ WORD) + 1
        if operand.startswith("0x"):
            return int(operand, 16)
        return self.constant(operand, 4) if operand[0] == "c" else self.values.get(operand, 0)

    def constant(self, operand, size):
        at = sum(map(self.read, operand[7:-1].split("+"))) & WORD
        return int.from_bytes(self.constants[at : at + size], "little")

    def pair(self, operand):
        if operand[0] == "c":
            return self.constant(operand, 8)
        return self.read(operand) | self.read(_after(operand, 1)) << 32

    def has(self, *suffixes):
        return any(suffix in self.suffixes for suffix in suffixes)

    def number(self, word):
        return word & WORD if self.has("U32") else _signed(word & WORD)

    def execute(self, instruction):
        _, name, self.suffixes, operands, *_ = instruction
        if name.startswith(_WITHOUT_RESULT):
            return
        name = name.removeprefix("U")  # The same work, on a whole warp's registers.
        count = 2 if name.endswith("SETP") or name in ("PLOP3", "SHFL") else 1
        count += name == "LOP3" and bool(_is_predicate(operands[0]))
        while name in ("IADD3", "LEA", "IMAD") and _is_predicate(operands[count]):
            count += 1  # A carry.
        results = [0, 0] if name in _DATA else getattr(self, name)(*operands[count:])
        is_pair = self.has("64", "WIDE") or name in ("CS2R", "DADD", "DMUL", "DFMA")
        words = 4 if self.has("128") else 2 if is_pair else 1
        for target, result in zip(
            operands[:count], results[-count:] if name == "LOP3" else results, strict=False
        ):
            if target not in ("RZ", "URZ", "PT", "UPT"):
                for i in range(1 if _is_predicate(target) else words):
                    self.values[_after(target, i)] = result >> 32 * i & WORD

    def MOV(self, source, *_):
        return [self.read(source)]

    S2R = S2UR = CS2R = R2UR = MOV

    def HFMA2(self, a, _b, high, low=None):
        """With -RZ as a factor, it only loads a constant."""
        is_constant = a == "-RZ" and low is not None
        halves = (_recast(float(half), "e", "H") for half in (low, high) if is_constant)
        return [sum(half << 16 * i for i, half in enumerate(halves))]

    def LDC(self, source):
        return [self.constant(source, Instruction("", "", self.suffixes, [], 0, 0).bytes_moved)]

    def IADD3(self, *sources):
        total = sum(map(self.read, sources))
        return [total, min(total >> 32, 1), total >> 33]

    VIADD = IADD3

    def IMAD(self, a, b, added, carry="RZ"):
        total = self.number(self.read(a)) * self.number(self.read(b)) % 2**64 + self.read(carry)
        total += self.pair(added) if self.has("WIDE", "HI") else self.read(added)
        return [total >> 32 if self.has("HI") else total, total >> 64]

    def LEA(self, *sources):
        low, added, *rest = map(self.read, sources)
        carry = rest.pop() if self.has("X") else 0
        high = rest[0] if len(rest) == 2 else -(low >> 31 & 1) & WORD
        shifted = (high << 32 | low & WORD) << rest[-1]
        total = (shifted >> 32 if self.has("HI") else shifted) % 2**32 + added + carry
        return [total, total >> 32]

    def SHF(self, *sources):
        low, count, high = map(self.read, sources)
        most = 63 if self.has("U64", "S64") else 32
        count = count % (64 if most == 63 else 32) if self.has("W") else min(count, most)
        both = _signed(high << 32 | low, 64) if self.has("S32", "S64") else high << 32 | low
        both = both << count if self.has("L") else both >> count
        return [both >> 32 if self.has("HI") else both]

    def LOP3(self, a, b, c, table, or_predicate):
        result = _look_up(*map(self.read, (table, a, b, c))) & WORD
        return [int(result != 0) | self.read(or_predicate), result]

    def PLOP3(self, *sources):
        given = [self.read(s[:-5]) >> 31 if ".SIGN" in s else self.read(s) for s in sources[:3]]
        return [_look_up(self.read(table), *given) & 1 for table in sources[3:]]

    def ISETP(self, a, b, other, of_lower_halves=None):
        a, b = self.number(self.read(a)), self.number(self.read(b))
        relations = {"LT": a < b, "LE": a <= b, "GT": a > b, "GE": a >= b, "EQ": a == b}
        holds = int(relations.get(self.suffixes[0], a != b))
        holds = self.read(of_lower_halves) if of_lower_halves and a == b else holds
        join = int.__and__ if self.has("AND") else int.__or__ if self.has("OR") else int.__xor__
        return [join(holds, self.read(other)), join(1 - holds, self.read(other))]

    def SEL(self, a, b, takes_first):
        return [self.read(a if self.read(takes_first) else b)]

    def VIMNMX(self, *sources):
        *addends, b, takes_least = map(self.read, sources)
        return [(min if takes_least else max)(self.number(sum(addends)), self.number(b))]

    IMNMX = VIADDMNMX = VIMNMX

    def PRMT(self, *sources):
        low, choices, high = map(self.read, sources)
        result = 0
        for i in range(4):
            choice = choices >> 4 * i
            byte = (high << 32 | low) >> 8 * (choice & 7) & 255
            result |= (255 * (byte >> 7) if choice & 8 else byte) << 8 * i
        return [result]

    def SGXT(self, source, bits):
        low = self.read(source) % 2 ** self.read(bits)
        return [low if self.has("U32") else _signed(low, self.read(bits))]

    def IABS(self, source):
        return [abs(self.number(self.read(source)))]

    def P2R(self, _, source, chosen):
        bits = sum(self.read(f"P{i}") << i for i in range(7))
        return [self.read(source) & ~self.read(chosen) | bits & self.read(chosen)]

    def R2P(self, source, chosen):
        register, _, byte = source.partition(".B")
        word = self.read(register) >> 8 * int(byte or 0)
        self.values |= {f"P{i}": word >> i & 1 for i in range(7) if self.read(chosen) >> i & 1}
        return []

    # An integer division starts from an estimate of the reciprocal.

    def I2F(self, source):
        return [_recast(self.number(self.read(source)), "f", "I")]

    def MUFU(self, source):
        word = self.read(source.strip("-|")) if self.suffixes == ["RCP"] else 0
        return [_recast(1 / _recast(word, "I", "f"), "f", "I") if word >> 23 & 255 else 0]

    def F2I(self, source):
        return [min(math.trunc(_recast(self.read(source), "I", "f")), WORD)]


@dataclass
class Trace:
    issued: Counter = field(default_factory=Counter)
    bytes_moved: int = 0
    peak_bytes: int = 0
    """In flight, of 16-byte loads."""
    bytes_in_flight: list = field(default_factory=list)
    """At each arithmetic instruction between the first arrival of 16-byte loads and the last."""


def follow(listing, parameters, threads, block, thread=0):
    """A wait for a scoreboard is a wait for every load that holds it, as on the hardware."""
    code, state, trace = parse(listing), Thread(parameters, threads, block, thread), Trace()
    pending, samples, returns, address = [0] * 8, None, [], 0
    for _ in range(1_000_000):
        instruction = code[address]
        name, operands = instruction.name, instruction.operands
        address += 16
        trace.issued[name] += 1
        for board in (i for i in range(6) if instruction.waits >> i & 1 and pending[i]):
            pending[board], samples = 0, samples or []
            trace.bytes_in_flight = samples.copy()
        if samples is not None and (name in _ARITHMETIC or name == "SEL"):
            samples.append(sum(pending))
        if not state.read(instruction.guard):
            continue
        if name in ("LDG", "STG"):
            trace.bytes_moved += instruction.bytes_moved
        if name == "LDG" and instruction.bytes_moved == 16:
            pending[instruction.sets] += instruction.bytes_moved
            trace.peak_bytes = max(trace.peak_bytes, sum(pending))
        if name not in ("BRA", "CALL", "RET", "EXIT"):
            state.execute(instruction)
        elif "DIV" in instruction.suffixes:
            continue  # The warp has not diverged.
        elif all(map(state.read, filter(_is_predicate, operands))):
            if name == "EXIT":
                return trace
            if name == "CALL":
                returns.append(address)
            address = returns.pop() if name == "RET" else int(operands[-1], 16)
    raise AssertionError("the thread does not end")
