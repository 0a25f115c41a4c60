"""One PTX instruction as a C statement. An opcode or modifier that is not listed here is an error."""

import itertools
import re

SITES = 2048
_TYPE = re.compile(r"[usbf](8|16|32|64)|pred")
# Cache hints, scopes and approximations, none of which changes what is computed here.
_HINTS = {"nc", "ca", "cg", "cs", "volatile", "relaxed", "gpu", "gl", "cta", "uni", "sync", "aligned"}
_HINTS |= {"approx", "full", "ftz", "v2", "v4", "to"}
_SPECIAL = {"%tid.x": "at->thread", "%ctaid.x": "at->block", "%ntid.x": "at->threads"}
_SPECIAL |= {"%nctaid.x": "at->blocks", "%laneid": "(at->thread % 32)", "WARP_SZ": "32"}
_SPECIAL |= {
    f"%{n}{name}.{axis}": str(len(n)) for n in ("", "n") for name in ("tid", "ctaid") for axis in "yz"
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_ROUNDINGS = {"rzi": "trunc", "rmi": "floor", "rpi": "ceil", "rni": "rint"}
_SHARED = {"add": "{a} + {b}", "sub": "{a} - {b}", "neg": "-{a}"}
_ON_FLOATS = _SHARED | {
    "mul": "{a} * {b}",
    "div": "{a} / {b}",
    "rcp": "1 / {a}",
    "fma": "fma{f}({a}, {b}, {c})",
    "abs": "fabs{f}({a})",
    "min": "fmin{f}({a}, {b})",
    "max": "fmax{f}({a}, {b})",
    "sqrt": "sqrt{f}({a})",
    "rsqrt": "1 / sqrt{f}({a})",
    "ex2": "exp2{f}({a})",
    "lg2": "log2{f}({a})",
    "copysign": "copysign{f}({b}, {a})",
}
_ON_INTEGERS = _SHARED | {
    "div": "{b} ? (s128){a} / {b} : -1",
    "rem": "{b} ? (s128){a} % {b} : -1",
    "abs": "{a} < 0 ? -{a} : {a}",
    "min": "{a} < {b} ? {a} : {b}",
    "max": "{a} > {b} ? {a} : {b}",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "not": "~{a}",
    "shl": "(u32){b} < {bits} ? (u64){a} << {b} : 0",
    "shr": "(u32){b} < {bits} ? {a} >> {b} : -({a} < 0)",
    "bfe": "(__typeof__({a}))((u64){a} << ({bits} - {b} - {c})) >> ({bits} - {c})",
    "bfi": "{b} ^ (({b} ^ (u64){a} << {c}) & (((u128)1 << {d}) - 1) << {c})",
    "popc": "__builtin_popcountll({a})",
    "clz": "{a} ? __builtin_clzll({a}) - (64 - {bits}) : {bits}",
    "brev": "reverse_bits({a})",
    "prmt": "permute_bytes({a}, {b}, {c})",
}
_sites = itertools.count()


def identifier(name):
    return "_" + re.sub(r"\W", "_", name)


def split_operands(text):
    return [part.strip() for part in re.findall(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*", text)]


def c_type(kind):
    return kind.replace("b", "u")


def width(kind):
    return 1 if kind == "pred" else int(kind[1:])


class Instruction:
    """`symbols` maps the names of variables to C expressions for their addresses."""

    def __init__(self, opcode, operands, symbols):
        self.name, *suffixes = opcode.split(".")
        self.types = [suffix for suffix in suffixes if _TYPE.fullmatch(suffix)]
        self.modifiers = set(suffixes) - set(self.types) - _HINTS
        self.type = self.types[-1] if self.types else "b32"
        self.bits = width(self.type)
        self.operands, self.symbols = split_operands(operands), symbols

    def to_c(self):
        statement = getattr(self, f"_{self.name}", self._arithmetic)(*self.operands)
        if self.modifiers:
            raise KeyError(self.modifiers)
        return statement

    def take(self, *options):
        """Return which of `options` is a modifier, if any, and mark it as understood."""
        found = next((option for option in options if option in self.modifiers), None)
        self.modifiers.discard(found)
        return found

    def raw(self, operand):
        if operand[0] == "!":
            return "!" + self.raw(operand[1:])
        if re.match("0[fFdD]", operand):
            return f"0x{operand[2:]}ull"
        if re.match(r"-?\d", operand):
            return operand.rstrip("U") + "ull"
        return self.symbols.get(operand) or _SPECIAL.get(operand) or identifier(operand)

    def read(self, operand, kind=None):
        kind = kind or self.type
        if kind == "pred":
            return f"!!{self.raw(operand)}"
        return (
            f"as_{kind}({self.raw(operand)})" if kind[0] == "f" else f"(({c_type(kind)}){self.raw(operand)})"
        )

    def write(self, operand, value, kind=None):
        kind = kind or self.type
        if kind == "pred":
            value = f"({value}) & 1"
        converted = f"from_{kind}({value})" if kind[0] == "f" else f"({c_type(kind)})({value})"
        return "" if operand == "_" else f"{self.raw(operand)} = {converted};"

    def pointer(self, operand, size, access):
        base, _, offset = operand.strip("[]").partition("+")
        address = f"((u64){self.raw(base.strip())} + {offset or 0})"
        space = self.take("param", "local", "shared", "global", "const")
        if space in ("param", "local"):
            return f"(void *){address}"
        if space == "shared":
            return f"shared_at((u32){address}, {size}, {access})"
        return f"{'global' if space else 'generic'}_at({address}, {size}, {access}, {next(_sites) % SITES})"

    # Control

    def _bra(self, label):
        return f"goto {identifier(label)};"

    def _ret(self):
        return "return;"

    def _trap(self):
        return "trap(); return;"

    def _call(self, *operands):
        results = operands[:1] if operands[0][0] == "(" else ()
        function, *inputs = operands[len(results) :]
        names = [name for group in (*inputs, *results) for name in split_operands(group.strip("()"))]
        return (
            f"{identifier(function)}(at, (void *[]){{{', '.join('(void *)' + self.raw(n) for n in names)}}});"
        )

    def _bar(self, operand):
        return f"exchange(0, {self.raw(operand)});" if self.take("warp") else "barrier();"

    def _membar(self):
        return ""

    _barrier, _exit = _bar, _ret

    def _shfl(self, results, value, argument, packed, mask):
        result, _, in_range = results.partition("|")
        mode = self.take("up", "down", "bfly", "idx")
        return (
            f"int lane = at->thread % 32, from = source_lane(SHFL_{mode}, lane, {self.raw(argument)}, "
            f"{self.raw(packed)}); const u32 *all = exchange({self.raw(value)}, {self.raw(mask)});"
            + self.write(result, "all[from < 0 ? lane : from]")
            + self.write(in_range or "_", "from >= 0", "pred")
        )

    def _vote(self, result, vote, mask):
        test = {"ballot": "", "any": "!= 0", "all": f"== (u32){self.raw(mask)}"}[
            self.take("ballot", "any", "all")
        ]
        return self.write(result, f"ballot({self.raw(vote)}, {self.raw(mask)}) {test}")

    # Memory

    def _transfer(self, registers, address, access, template):
        names = [self.raw(name) for name in split_operands(registers.strip("{}"))]
        pointer = self.pointer(address, len(names) * self.bits // 8, access)
        moves = "".join(template.format(register=name, i=i) for i, name in enumerate(names) if name != "__")
        return f"{c_type(self.type.replace('f', 'u'))} *p = {pointer}; {moves}"

    def _ld(self, registers, address):
        return self._transfer(registers, address, "LOAD", "{register} = p[{i}];")

    def _st(self, address, registers):
        return self._transfer(registers, address, "STORE", "p[{i}] = {register};")

    def _atom(self, result, address, *values):
        first, last = self.read(values[0]), self.read(values[-1])
        operation = self.take("exch", "cas", "add", "min", "max", "and", "or")
        templates = _ON_INTEGERS | {"exch": "{b}", "cas": f"old == {first} ? {last} : old"}
        new = templates[operation].format(a="old", b=first)
        if self.type == "f32" and operation == "add":
            new = f"flush_subnormal({new})"
        kind, pointer = c_type(self.type), self.pointer(address, self.bits // 8, "ATOMIC")
        return f"{kind} *p = {pointer}, old = *p; *p = {new}; {self.write(result, 'old')}"

    def _red(self, *operands):
        return self._atom("_", *operands)

    def _cvta(self, result, address):
        shift = "^ SHARED_WINDOW" if self.take("shared", "global", "local", "const") == "shared" else ""
        return self.write(result, f"{self.raw(address)} {shift}")

    # Values

    def _mov(self, result, value):
        if "{" not in result + value:
            return self.write(result, self.raw(value), self.type.replace("f", "u"))
        parts = split_operands((result if "{" in result else value).strip("{}"))
        bits = self.bits // len(parts)
        if "{" in result:
            return "".join(
                self.write(p, f"{self.raw(value)} >> {i * bits}", f"u{bits}") for i, p in enumerate(parts)
            )
        return self.write(
            result, " | ".join(f"(u64){self.read(p, f'u{bits}')} << {i * bits}" for i, p in enumerate(parts))
        )

    def _selp(self, result, if_true, if_false, condition):
        chosen = f"{self.raw(condition)} ? {self.raw(if_true)} : {self.raw(if_false)}"
        return self.write(result, chosen, f"u{self.bits}")

    def _cvt(self, result, operand):
        target, value = self.types[0], self.read(operand)
        if rounding := _ROUNDINGS.get(self.take("rn", *_ROUNDINGS)):
            value = f"{rounding}({value})"
        if target[0] == "f" and self.take("sat"):
            value = f"fmin(fmax({value}, 0), 1)"
        if self.type[0] == "f" and target[0] != "f":
            bits = width(target)
            limits = f"INT{bits}_MIN, INT{bits}_MAX" if target[0] == "s" else f"0, UINT{bits}_MAX"
            if_nan = 0 if self.bits == 32 and bits < 64 else f"INT{bits}_MIN"
            value = f"SATURATE({value}, {limits}, {if_nan})"
        return self.write(result, value, target)

    def _setp(self, result, first, second):
        a, b = self.read(first), self.read(second)
        tests = {name: f"{a} {sign} {b}" for name, sign in _COMPARISONS.items()}
        if self.type[0] == "f":
            nan = f"isunordered({a}, {b})"
            unordered = {f"{name}u": f"{nan} || {test}" for name, test in tests.items()}
            tests |= unordered | {"ne": f"islessgreater({a}, {b})", "nan": nan, "num": f"!{nan}"}
        return self.write(result, tests[self.take(*tests)], "pred")

    def _testp(self, result, value):
        tests = {"finite": "isfinite", "infinite": "isinf", "notanumber": "isnan"}
        return self.write(result, f"!!{tests[self.take(*tests)]}({self.read(value)})", "pred")

    def _shf(self, result, low, high, count):
        both, count = f"((u64){self.read(high)} << 32 | {self.read(low)})", self.read(count)
        count = (
            f"({count} % 32)" if self.take("wrap", "clamp") == "wrap" else f"({count} < 32 ? {count} : 32)"
        )
        return self.write(
            result, f"{both} << {count} >> 32" if self.take("l", "r") == "l" else f"{both} >> {count}"
        )

    def _bfind(self, result, value):
        zeros = f"__builtin_clzll({self.read(value)})"
        position = f"{zeros} - {64 - self.bits}" if self.take("shiftamt") else f"63 - {zeros}"
        return self.write(result, f"{self.read(value)} ? {position} : -1", "u32")

    def _arithmetic(self, result, *operands):
        values = dict(zip("abcd", map(self.read, operands), strict=False))
        if self.type[0] == "f":
            value = _ON_FLOATS[self.name].format(f="f" if self.bits == 32 else "", **values)
            if self.name == "fma" and self.bits == 32 and self.take("rm"):
                value = "round_down((long double){a} * {b} + {c})".format(**values)
            # Without .rn, the card's assembler may fuse a multiply and an add, and so may gcc.
            return self.write(result, f"ROUNDED({value})" if self.take("rn") else value)
        carries_in, name = self.name in ("addc", "subc", "madc"), self.name[:3]
        kind, double = self.type, f"{self.type[0]}{2 * self.bits}"
        if name in ("mul", "mad"):
            part = self.take("lo", "hi", "wide")
            kind = double if part == "wide" else kind
            value = f"({kind})(({double}){values['a']} * {values['b']} >> {self.bits if part == 'hi' else 0})"
            addend = self.read(operands[2], kind) if name == "mad" else 0
        elif carries_in or "cc" in self.modifiers:
            value, addend = values["a"], values["b"]
        else:
            return self.write(result, _ON_INTEGERS[self.name].format(bits=self.bits, **values))
        sign, unsigned = "-" if name == "sub" else "+", f"(u{width(kind)})"
        terms = [f"(u128){unsigned}{value}", f"{unsigned}{addend}", "carry" if carries_in else "0"]
        carry_out = f"carry = total >> {self.bits} & 1;" if self.take("cc") else ""
        return f"u128 total = {f' {sign} '.join(terms)};" + self.write(result, "total", kind) + carry_out
