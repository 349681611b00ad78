"""The blobs of a weightless package, each made when it is asked for, from a seed of its own."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable

import numpy as np

from quantlab.mil.blobs import BlobFile, BlobStore
from quantlab.mil.constexpr import decode
from quantlab.mil.dtypes import DType, pack
from quantlab.mil.package import Package
from quantlab.mil.program import Function, Op
from quantlab.mil.values import Constant, ValueType
from quantlab.models.rebuild import codes, purposes
from quantlab.models.rebuild.readers import Reader, computing, direct_readers
from quantlab.models.rebuild.rotary import Rotary, find_rotary
from quantlab.support.errors import InputError
from quantlab.weights.sites.stored import chain


def identity(function: Function, op: Op) -> Hashable:
    """Equal for two constant ops that decode the same stored values in the same way."""
    links = chain(function, op)
    return tuple((link.type, *((c.key, c.type) for c in link.literals())) for link in links)


class StandIns:
    """A constant is known by its blob, or by its `identity` if it is the result of decoding."""

    def __init__(self, package: Package) -> None:
        self._types: dict[Hashable, ValueType] = {}
        self._readers: dict[Hashable, list[Reader]] = defaultdict(list)
        self._latest: tuple[Hashable, np.ndarray] | None = None
        for function in package.functions:
            for op in function.ops:
                self._add(function, op)
        self._rotary = self._find_rotary_tables()
        self._zero_points_vary = self._has_own_zero_points()

    def unquantized(self, function: Function, op: Op) -> np.ndarray:
        """The values that a compressed constant's codes were fitted to, or else its own."""
        links = list(chain(function, op))
        is_invented = any(literal.blob for link in links for literal in link.literals())
        if is_invented and all(codes.is_fitted(function, link) for link in links):
            return self.values(identity(function, op))
        return decode(function, op)[0]

    def _add(self, function: Function, op: Op) -> None:
        if op.type.startswith("constexpr_"):
            # A sparse result is a mask and then the values.
            *_, result = op.outputs
            key = identity(function, op)
            self._types[key] = op.outputs[result]
            self._readers[key] += direct_readers(function, result)
        bound = [(name, a) for name, arguments in op.inputs.items() for a in arguments]
        for parameter, literal in (*op.attributes.items(), *bound):
            if isinstance(literal, Constant) and literal.blob:
                self._declare(op, literal)
                self._readers[literal.blob] += (
                    direct_readers(function, op.output)
                    if op.type == "const"
                    else [Reader(function, op, parameter, literal)]
                )

    def _declare(self, op: Op, literal: Constant) -> None:
        known = self._types.setdefault(literal.blob, literal.type)
        if literal.type.dtype.blob is None:
            raise InputError(f"the {op} has a blob of {literal.type}, which no weight file holds.")
        if (known.dtype, np.prod(known.fixed_shape)) != (literal.type.dtype, literal.size):
            raise InputError(
                f"the {op} declares {literal.type} for a blob that is {known} elsewhere; the dump "
                "is damaged, so copy it again."
            )

    def _find_rotary_tables(self) -> dict[Hashable, tuple[Rotary, int]]:
        """Each table, with the number of like ones before it: the nth sine suits the nth cosine."""
        tables = {}
        counts: Counter[Hashable] = Counter()
        for key, declared in self._types.items():
            readers = list(computing(self._readers[key]))
            if declared.dtype.is_float and (rotary := find_rotary(readers, declared.fixed_shape)):
                tables[key] = rotary, counts[rotary, declared]
                counts[rotary, declared] += 1
        return tables

    def _has_own_zero_points(self) -> bool:
        """Equal constants share a blob, so a zero point that two weights share is a constant one.
        Before iOS 18 symmetric weights have zero points too, and only like ones apart tell."""
        types: Counter[ValueType] = Counter()
        is_optional = False
        for key, readers in self._readers.items():
            users = [r for r in readers if r.op.is_constant and r.parameter in codes.ZERO_POINTS]
            if len({identity(user.function, user.op) for user in users}) > 1:
                return False
            if users:
                types[self._types[key]] += 1
                is_optional |= users[0].parameter == "offset"
        return is_optional or any(count > 1 for count in types.values())

    def values(self, key: Hashable) -> np.ndarray:
        declared = self._types[key]
        return np.asarray(self._invent(key), declared.dtype.numpy).reshape(declared.fixed_shape)

    def _invent(self, key: Hashable) -> np.ndarray:
        declared, readers = self._types[key], self._readers[key]
        if not np.prod(declared.fixed_shape):
            return np.zeros(declared.fixed_shape)
        rng = np.random.default_rng(list(hashlib.sha256(repr(key).encode()).digest()))
        if decoder := next((reader for reader in readers if reader.op.is_constant), None):
            if decoder.parameter in codes.ZERO_POINTS:
                return codes.zero_points(decoder, rng, self._zero_points_vary)
            if decoder.parameter in codes.MASKS:
                return codes.sparsity_mask(decoder, rng)
            return codes.fitted(decoder, self._wanted(decoder), rng)
        if key in self._rotary:
            rotary, rank = self._rotary[key]
            return purposes.rotary_table(rotary, declared.fixed_shape, rank)
        return purposes.stand_in(list(computing(readers)), declared, rng)

    def _wanted(self, decoder: Reader) -> np.ndarray:
        """What an op should decode to. Its parameters are written together, so one is kept."""
        key = identity(decoder.function, decoder.op)
        if self._latest is None or self._latest[0] != key:
            self._latest = None
            self._latest = key, self.values(key)
        return self._latest[1]


class StandInStore(BlobStore):
    """Weight files that exist nowhere. Once `stand_ins` is set, a blob reads as its stand-in."""

    stand_ins: StandIns | None = None

    def file(self, name: str) -> BlobFile:
        if self.stand_ins is None:
            raise InputError(
                "the dump cannot be rebuilt: it keeps a value that shapes the graph, such as an "
                "axis or a size, in its weight file. Use the whole model."
            )
        return _StandInFile(name, self.stand_ins)


class _StandInFile(BlobFile):
    def __init__(self, name: str, stand_ins: StandIns) -> None:
        self._name = name
        self._stand_ins = stand_ins

    def raw(self, offset: int, dtype: DType, count: int) -> np.ndarray:
        return pack(self._stand_ins.values((self._name, offset)), dtype)
