"""What a compiled GPU program would do, read from its text: its kernels' costs, and its faults."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

MEMORY = 84_942_979_072 * 3 // 4  # the share of an H100 that JAX takes
BYTES_A_SECOND = 3e12
FLOPS_A_SECOND = {"bf16": 700e12, "tf32": 350e12, "f32": 60e12}
# Indices and logits are fewer than this, and a batch of 32 CIFAR images is more.
ACTIVATIONS = 90_000
SERIAL_ROUNDS = 24  # more than a binary search takes

INSTRUCTION = re.compile(r"  (?:ROOT )?%(\S+) = (.+?) ([a-z-]+)\((.*?)\)(, .*)?")
ARRAY = re.compile(r"(pred|[a-z]+\d+)\w*\[([\d,]*)\]")
NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
READS_A_PART = {"gather", "slice", "dynamic-slice"}


class Instruction(NamedTuple):
    name: str
    arrays: list  # the results' types and shapes
    operation: str
    operands: list
    attributes: str

    @property
    def sizes(self):
        return [math.prod(shape) for _, shape in self.arrays]

    @property
    def bytes(self):
        bits = (int(re.sub(r"\D", "", kind) or 8) for kind, _ in self.arrays)
        return sum(size * each // 8 for size, each in zip(self.sizes, bits, strict=True))

    def attribute(self, pattern):
        return next(iter(re.findall(pattern, self.attributes)), "")

    @property
    def target(self):
        """Its operation, or the library function that it calls."""
        return self.attribute(r'custom_call_target="(.*?)"') or self.operation

    @property
    def source(self):
        return self.attribute(r'op_name="(.*?)"') or self.name


class Kernel(NamedTuple):
    instruction: Instruction
    launches: int
    bytes: int
    flops: float
    products: str  # their precision, if it has any

    @property
    def seconds(self):
        """The least: as if it ran at the device's peak, and were launched for free."""
        return max(self.bytes / BYTES_A_SECOND, self.flops / FLOPS_A_SECOND.get(self.products, 1))


def parse(text):
    """Each computation's instructions by name. The program begins at `ENTRY`."""
    computations = {}
    for line in text.splitlines():
        if heading := re.match(r"(ENTRY) |%(\S+) \(", line):
            current = computations[heading[1] or heading[2]] = {}
        elif found := INSTRUCTION.fullmatch(line):
            name, result, operation, operands, attributes = found.groups("")
            arrays = [
                (kind, [*map(int, re.findall(r"\d+", s))]) for kind, s in ARRAY.findall(result)
            ]
            inputs = [current[each] for each in re.findall(r"%([\w.-]+)", operands)]
            current[name] = Instruction(name, arrays, operation, inputs, attributes)
    return computations


def products(instruction):
    """The FLOPs and precision of a convolution or a product of matrices."""
    target = instruction.target
    if not re.search(r"cudnn\$conv|cublas|^convolution$|^dot$", target):
        return 0, ""
    arrays = [each.arrays[0] for each in (*instruction.operands[:2], instruction)]
    sizes, kind = [math.prod(shape) for _, shape in arrays], arrays[0][0]
    if kind == "f32" and "highest" not in instruction.attributes.lower():
        kind = "tf32"
    if labels := instruction.attribute(r"dim_labels=\w+_(\w+)->"):
        kernel, output = (2, 1) if "Filter" in target else (1, 0 if "Input" in target else 2)
        return 2 * sizes[output] * sizes[kernel] / arrays[kernel][1][labels.index("o")], kind
    return 2 * math.sqrt(math.prod(sizes)), kind


def bytes_read(instructions):
    """By a fused kernel, which may take only a part of an operand."""
    shares = {instructions[-1].name: 1}  # of each one's elements, that the result needs
    for each in reversed(instructions):
        for operand in each.operands:
            share = shares.get(each.name, 0)
            if each.operation in READS_A_PART:
                share *= each.sizes[0] / operand.sizes[0]
            elif share and each.sizes != operand.sizes:
                share = 1
            shares[operand.name] = min(1, shares.get(operand.name, 0) + share)
    parameters = (each for each in instructions if each.operation == "parameter")
    return sum(each.bytes * shares.get(each.name, 0) for each in parameters)


def rounds(loop):
    return int(loop.attribute(r'known_trip_count":{"n":"(\d+)"') or 0)


def kernels(computations, name="ENTRY", launches=1):
    """A loop of unknown length counts as one round, and a branch as all its sides."""
    for each in computations[name].values():
        called = [n for n in re.findall(r"%([\w.-]+)", each.attributes) if n in computations]
        if each.operation in ("while", "conditional", "call", "async-start"):
            for inner in called:
                yield from kernels(computations, inner, launches * (rounds(each) or 1))
        elif each.operation not in NO_KERNEL and not each.operation.endswith("-done"):
            is_fused = each.operation == "fusion"
            parts = [*computations[called[0]].values()] if is_fused else [each]
            read = bytes_read(parts) if is_fused else sum(x.bytes for x in each.operands)
            yield Kernel(each, launches, read + each.bytes, *max(map(products, parts)))


@dataclass(eq=False)
class Plan:
    name: str  # of the jitted function
    options: dict  # for the compiler
    memory: int  # on each device
    computations: dict

    @classmethod
    def of(cls, executable, options):
        from co_jax.devices import planned_bytes

        text = executable.as_text()
        name = re.match(r"HloModule jit_(\w+)", text)[1]
        return cls(name, options, planned_bytes(executable), parse(text))

    def __repr__(self):
        return self.name

    @property
    def kernels(self):
        return list(kernels(self.computations))

    @property
    def instructions(self):
        return [each for part in self.computations.values() for each in part.values()]

    @property
    def convolutions(self):
        """By each one's precision and its number of images."""
        found = (each for each in self.instructions if "dim_labels" in each.attributes)
        return {(products(each)[1], each.operands[0].arrays[0][1][0]) for each in found}

    def is_serial(self, loop):
        """Many rounds over a large array, and not because each is a pass of the model."""
        body = kernels(self.computations, loop.attribute(r"body=%([\w.-]+)"))
        is_long = not 0 < rounds(loop) <= SERIAL_ROUNDS
        return is_long and max(loop.sizes) > ACTIVATIONS and not any(each.flops for each in body)

    def faults(self, is_bfloat16=False):
        for each in self.instructions:
            target, where = each.target.lower(), f"{self.name}, at {each.source}"
            if "sort" in target and (size := each.operands[0].sizes[0]) > ACTIVATIONS:
                yield f"A sort of {size:,} elements in {where}"
            if target == "while" and self.is_serial(each):
                yield f"A serial loop of {rounds(each) or 'unknown'} rounds in {where}"
            if is_bfloat16 and "dim_labels" in each.attributes and products(each)[1] != "bf16":
                yield f"A float32 convolution in {where}"
        if self.memory > MEMORY:
            yield f"{self.name} plans {self.memory / 1e9:.0f} GB, of {MEMORY / 1e9:.0f}"

    def figures(self):
        """Launches, gigabytes, teraFLOPs and least milliseconds."""
        rows = [
            (k.launches, (1, k.bytes / 1e9, k.flops / 1e12, k.seconds * 1e3)) for k in self.kernels
        ]
        return [sum(launches * row[column] for launches, row in rows) for column in range(4)]
