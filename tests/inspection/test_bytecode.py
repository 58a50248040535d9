"""Reading bytecode gives the same answers on every supported Python, whose instructions differ."""

import textwrap

import pytest

from ddpfix.inspection.bytecode import decoded, names_in, nested, strings_in


def code_of(body, file="model.py"):
    """The code of a method whose body starts on line 2."""
    source = "def forward(self, x, y):\n" + textwrap.indent(textwrap.dedent(body).strip(), "    ")
    namespace = {}
    exec(compile(source, file, "exec"), namespace)
    return namespace["forward"].__code__


def loads(body):
    return {".".join(load.chain): load for load in decoded(code_of(body)).loads}


def statements(body):
    return decoded(code_of(body)).statements


@pytest.mark.parametrize(
    "body, chains",
    [
        ("return self.first.weight", {"self.first.weight"}),
        ("return bert.embeddings(x)", {"bert.embeddings", "x"}),
        ("return x + self.scale", {"x", "self.scale"}),  # Python 3.13 loads both locals at once
        ("z = 1; return x.shape", {"x.shape"}),
        ("return next(self.parameters()).dtype", {"next", "self.parameters", ".dtype"}),
        ("return self.layers[0].weight.dtype", {"self.layers", ".weight.dtype"}),
        ("self.calls += 1", {"self.calls"}),
        ("return lambda: self.head.bias", {"self.head.bias"}),
    ],
)
def test_dotted_names(body, chains):
    # Python 3.13 loads `self` plainly to build a closure, and reports the variable that it has just stored.
    assert loads(body).keys() - {"self", "z"} == chains


def test_loads_inside_a_comprehension_are_found():
    assert {"self.layers", "layer.weight"} <= loads("return [layer.weight for layer in self.layers]").keys()


def test_a_method_call_is_told_from_a_read():
    found = loads("return self.first.forward(x), self.second.forward")
    assert found["self.first.forward"].is_called
    assert not found["self.second.forward"].is_called


def test_a_load_is_on_the_line_of_its_last_attribute():
    found = loads("""
        z = x
        return add(
            self.first,
            self.second,
        )
    """)
    assert found["self.first"].location == ("model.py", 4)
    assert found["self.second"].location == ("model.py", 5)


def test_equal_code_from_two_files_keeps_each_file():
    for file in ("one.py", "two.py"):
        assert {load.location.file for load in decoded(code_of("return x.y", file)).loads} == {file}


def test_a_chain_survives_an_index_too_large_for_one_instruction():
    many_names = "\n".join(f"x.name{number}" for number in range(300))
    assert "self.first.weight" in loads(f"{many_names}\nreturn self.first.weight")


@pytest.mark.parametrize(
    "body, attribute, receiver",
    [
        ("self.last = x", "last", "self"),
        ("self.inner.last = y.mean()", "last", "self"),
        ("self.total += x", "total", "self"),
        ("log[0] = x", None, "log"),
        ("log[0] += x", None, "log"),
        ("log[:2] = x", None, "log"),
        ("del log[0]", None, "log"),
        ("z = self.first", None, None),
        ("return self.first", None, None),
    ],
)
def test_what_a_statement_stores(body, attribute, receiver):
    (statement,) = statements(body)
    assert (statement.stored_attribute, statement.receiver) == (attribute, receiver)


def test_statements_have_their_own_line_names_and_strings():
    first, second = statements("""
        z = torch.ones(3, device="cuda:0")
        return self.head(z)
    """)
    assert (first.location.line, first.names) == (2, ("torch", "ones"))
    assert set(first.strings) == {"device", "cuda:0"}
    assert (second.location.line, second.names, second.strings) == (3, ("self", "head", "z"), ())


def test_globals_that_are_read_or_assigned():
    found = decoded(code_of("global calls\ncalls = scale\nz = self.attribute\nreturn lambda: hidden"))
    assert found.globals == {"calls", "scale", "hidden"}
    assert found.assigned == {"calls"}


def test_only_a_variable_of_an_enclosing_function_counts_as_assigned():
    outer, inner = nested(
        code_of("""
            count = 0
            def advance():
                nonlocal count
                count += 1
        """)
    )
    assert decoded(inner).assigned == {"count"}
    assert decoded(outer).assigned == set()


def test_names_and_strings_include_nested_functions_and_leave_out_locals():
    code = code_of('z = getattr(self, "head")\nreturn lambda: x.to("cpu")')
    assert names_in(code) == {"getattr", "to"}
    assert strings_in(code) >= {"head", "cpu"}  # Python 3.10 adds the lambda's name
