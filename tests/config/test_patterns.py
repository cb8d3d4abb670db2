import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmodel.config import MeshConfig, ModelConfig, allocate_pattern
from jaxmodel.support.errors import InputError
from tests.helpers import upstream

TABLES = upstream("mamba2")[0]


@pytest.mark.parametrize("row", TABLES["layer_allocation"]["examples"])
def test_allocation_equals_megatron(row):
    def allocate():
        ratios = {name: row[name] for name in ("attention_ratio", "mlp_ratio")}
        return allocate_pattern(row["num_layers"], override=row["override_pattern"], **ratios)

    if "error" in row:
        with pytest.raises(InputError):
            allocate()
    else:
        assert allocate() == row["pattern"]


@pytest.mark.parametrize("row", TABLES["pattern_parsing"]["examples"], ids=lambda r: r["pattern"])
def test_patterns_parse_as_in_megatron_without_its_newer_symbols(row):
    if "error" in row or not row["pattern"] or set(row["pattern"]) & set("+/"):
        with pytest.raises(ValueError, match="pattern"):
            ModelConfig(pattern=row["pattern"], hidden_size=64)
    else:
        assert len(ModelConfig(pattern=row["pattern"], hidden_size=64).stack) == row["num_layers"]


@given(st.text("M*-E|+ m\n", max_size=8))
def test_any_pattern_gives_its_layers_or_our_error(pattern):
    symbols = pattern.replace("|", "")
    if symbols and set(symbols) <= set("M*-E"):
        assert len(ModelConfig(pattern=pattern, hidden_size=64).stack) == len(symbols)
    else:
        with pytest.raises(InputError):
            ModelConfig(pattern=pattern, hidden_size=64)


@given(st.lists(st.sampled_from(["tp", "ep", "pp", "=", "=", "2", "0", ",", " ", "-", "²"])))
def test_any_mesh_text_round_trips_or_gives_our_error(words):
    try:
        mesh = MeshConfig.parse("".join(words))
    except InputError:
        return
    assert MeshConfig.parse(str(mesh)) == mesh
