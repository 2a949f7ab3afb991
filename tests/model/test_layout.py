import pytest

from lightning_ood.model.layout import Layout, View


def layout(prefix):
    return Layout(
        "multiclass",
        heads=[(f"{prefix}fc", 0)],
        calls={f"{prefix}fc": 1},
        source=f"{prefix}fc",
        views={"net.body": View(f"{prefix}body", "flat", 2)},
        called=prefix[:-1],
    )


def test_a_layout_for_an_inner_module():
    assert layout("net.").within("net") == layout("")
    assert layout("net.").within("") == layout("net.")
    with pytest.raises(ValueError, match="outside 'ne'"):
        layout("net.").within("ne")
