"""A PTX module as C: a function for each kernel, with its registers as local variables."""

import re
from collections import Counter
from typing import NamedTuple

from support.emulator.instructions import Instruction, identifier, split_operands, width

_STATEMENT = re.compile(r"[{}]|[\w$]+:|[^\s;{}][^;]*;")
_FUNCTION = re.compile(r"[.\w\s]*?\.(entry|func)\s*(\([^)]*\))?\s*([\w$]+)\s*(\([^)]*\))?[^;{]*([;{])")
_VARIABLE = re.compile(
    r"\.[usbf](\d+)\s+(?:\.\w+\s+(?:\d+\s+)?)*([\w$]+)\s*(?:\[(\d*)\])?\s*(?:=\s*(.*))?$", re.S
)


class Module(NamedTuple):
    source: str
    # The sizes in bytes of each kernel's parameters.
    kernels: dict
    # Dynamic shared memory follows this many bytes of static.
    shared_bytes: int
    # Whether threads wait for each other, and so must run as fibres.
    cooperative: bool


def _parse_variable(declaration):
    """Return its name, the bits and the number of its elements, and its initialiser."""
    bits, name, count, initialiser = _VARIABLE.search(declaration.strip()).groups()
    return name, int(bits), int(count or 1), initialiser


def _counters(opcode):
    name = opcode.split(".")[0]
    yield "INSTRUCTIONS"
    if ".f64" in opcode and name not in ("ld", "st", "mov", "selp"):
        yield "FP64_INSTRUCTIONS"
    if name in ("bar", "barrier"):
        yield "BARRIERS"


class _Translator:
    def __init__(self):
        self.symbols, self.kernels, self.shared_bytes = {}, {}, 0

    def variable(self, declaration):
        name, bits, count, initialiser = _parse_variable(declaration)
        array = f"u{bits} {identifier(name)}[{count}] __attribute__((aligned(16)))"
        if ".shared" in declaration:
            dynamic = ".extern" in declaration
            self.symbols[name] = "STATIC_SHARED" if dynamic else str(self.shared_bytes)
            self.shared_bytes += 0 if dynamic else (count * bits // 8 + 15) // 16 * 16
            return ""
        if ".local" in declaration or ".param" in declaration:
            self.symbols[name] = f"(u64){identifier(name)}"
            return f"{array};"
        self.symbols[name] = f"((u64){identifier(name)} + MODULE)"
        values = re.sub(r"\b0[fFdD](?=[0-9a-fA-F]{8})", "0x", (initialiser or "0").strip("{} "))
        return f"static {array} = {{{values}}};"

    def registers(self, declaration):
        kind, listed = re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", declaration).groups()
        names = []
        for name in split_operands(listed):
            stem, _, count = name.rstrip(">").partition("<")
            names += [f"{stem}{i}" for i in range(int(count))] if count else [name]
        return f"u{max(width(kind), 8)} {', '.join(map(identifier, names))};"

    def body(self, text):
        lines, pending = [], Counter()

        def count_straight_run():
            lines.extend(f"counts[{counter}] += {number};" for counter, number in pending.items())
            pending.clear()

        for statement in _STATEMENT.findall(text):
            statement = " ".join(statement.rstrip(";").split())
            if statement in "{}":
                lines.append(statement)
            elif statement.endswith(":"):
                count_straight_run()
                lines.append(f"{identifier(statement[:-1])}:;")
            elif statement.startswith(".reg"):
                lines.append(self.registers(statement))
            elif statement.startswith("."):
                lines.append("" if statement.startswith(".pragma") else self.variable(statement))
            else:
                guard, opcode, operands = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", statement).groups()
                pending.update(_counters(opcode))
                instruction = Instruction(opcode, operands, self.symbols)
                if instruction.name in ("bra", "ret", "exit"):
                    count_straight_run()
                try:
                    code = instruction.to_c()
                except (KeyError, TypeError) as error:
                    raise NotImplementedError(f"the emulator does not know `{statement}`") from error
                lines.append(f"if ({instruction.raw(guard) if guard else 1}) {{ {code} }}")
        return "\n".join(lines)

    def function(self, header, body):
        kind, results, name, inputs, _ = header.groups()
        declarations = [part for group in (inputs, results) if group for part in group[1:-1].split(",")]
        parameters = [_parse_variable(part) for part in declarations if part.strip()]
        self.symbols |= {parameter[0]: f"(u64)arguments[{i}]" for i, parameter in enumerate(parameters)}
        if kind == "entry":
            self.kernels[name] = [bits * count // 8 for _, bits, count, _ in parameters]
        signature = f"void {identifier(name)}(const Position *at, void **arguments)"
        return f"{signature};" if body is None else f"{signature} {{\nu8 carry;\n{self.body(body)}\n}}"


def _end_of_block(text, start):
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()


def translate(ptx):
    text = re.sub(r"//.*|^\s*\.(version|target|address_size|file|loc)\b.*", "", ptx, flags=re.M).strip(
        "\0 \n"
    )
    translator, parts, position = _Translator(), [], 0
    while position < len(text):
        header = _FUNCTION.match(text, position)
        if header is None:
            end = text.index(";", position)
            parts.append(translator.variable(text[position:end]))
        elif header[5] == ";":
            end = header.end() - 1
            parts.append(translator.function(header, None))
        else:
            end = _end_of_block(text, header.end())
            parts.append(translator.function(header, text[header.end() : end]))
        position = end + 1
    source = "\n".join(['#include "machine.h"', f"#define STATIC_SHARED {translator.shared_bytes}", *parts])
    cooperative = bool(re.search(r"\b(bar|barrier|shfl|vote)\.", text))
    return Module(source, translator.kernels, translator.shared_bytes, cooperative)
