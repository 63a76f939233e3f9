"""The kernel launches and memory traffic of a compiled program's loops, read from its HLO."""

import math
import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]")
# Instructions that launch nothing, or whose kernels are in another computation.
_NOT_KERNELS = {
    "bitcast", "call", "conditional", "constant", "get-tuple-element", "opt-barrier", "parameter",
    "tuple", "while",
}  # fmt: skip


class Instruction(NamedTuple):
    result_type: str
    opcode: str
    operands: list[str]
    attributes: str


class Iteration(NamedTuple):
    """One iteration of a loop, for one block. Each operand and result counts once per kernel."""

    scope: str
    launch_count: int
    byte_count: int


def count_bytes(hlo_type: str) -> int:
    return sum(
        math.prod(map(int, filter(None, dimensions.split(",")))) * int(bits or 8) // 8
        for _, bits, dimensions in _ARRAY.findall(hlo_type)
    )


def parse_computations(hlo: str) -> dict[str, dict[str, Instruction]]:
    computations: dict[str, dict[str, Instruction]] = {}
    for line in hlo.splitlines():
        if header := re.match(r"(?:ENTRY )?(%\S+) \(", line):
            instructions = computations[header[1]] = {}
        elif computations and (match := _INSTRUCTION.match(line)):
            name, result_type, opcode, operands, attributes = match.groups("")
            operands = re.findall(r"%[\w.-]+", operands)
            instructions[name] = Instruction(result_type, opcode, operands, attributes)
    return computations


def list_kernel_bytes(instructions: dict[str, Instruction]) -> dict[str, int]:
    """The bytes that each kernel of a computation reads and writes."""

    def count_traffic(kernel: Instruction) -> int:
        # A library call also returns its scratch buffer, which is not traffic.
        results = re.sub(r", s8\[\d+\]\S*\)$", ")", kernel.result_type)
        operands = (instructions[name].result_type for name in set(kernel.operands))
        return count_bytes(results) + sum(map(count_bytes, operands))

    return {
        name: count_traffic(instruction)
        for name, instruction in instructions.items()
        if instruction.opcode not in _NOT_KERNELS
    }


def measure_iterations(hlo: str) -> list[Iteration]:
    """One iteration of each `while` loop that is directly inside a scope named `jaxglm_*`."""
    computations, iterations = parse_computations(hlo), []
    for instructions in computations.values():
        for instruction in instructions.values():
            scope = re.search(r'jaxglm_(\w+)\)*/while"', instruction.attributes)
            if instruction.opcode == "while" and scope:
                names = re.findall(r"(?:condition|body)=(%[\w.-]+)", instruction.attributes)
                sizes = [
                    size for x in names for size in list_kernel_bytes(computations[x]).values()
                ]
                iterations.append(Iteration(scope[1], len(sizes), sum(sizes)))
    return iterations
