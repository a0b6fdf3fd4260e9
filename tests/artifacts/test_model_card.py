"""Our section of a model card, among the user's own text."""

import pytest

from servable_lora.artifacts.model_card import read_section, write_section

CARDS = {
    "plain": b"---\nlicense: mit\n---\n# Mine\n",
    "no last line break": b"# Mine",
    "Windows": b"\xef\xbb\xbf# Mine\r\n\r\nText\r\n",
    "GBK": "# 我的模型\n".encode("gbk"),
    "empty": b"",
}


@pytest.mark.parametrize("own", CARDS.values(), ids=CARDS)
def test_the_user_s_text_stays_byte_for_byte(tmp_path, own):
    card = tmp_path / "README.md"
    card.write_bytes(own)
    write_section(tmp_path, ["first"])
    card.write_bytes(card.read_bytes() + b"Added later")
    write_section(tmp_path, ["second", r"\1"])
    assert read_section(tmp_path) == ["second", r"\1"]
    assert card.read_bytes().endswith(b"Added later")

    write_section(tmp_path, [])
    assert card.read_bytes() == own + b"Added later"


def test_text_after_a_section_whose_end_was_deleted_is_the_user_s(tmp_path):
    card = tmp_path / "README.md"
    card.write_text("# Mine\n")
    write_section(tmp_path, ["first"])
    card.write_text(card.read_text().replace("<!-- servable-lora: end -->", "My results"))
    write_section(tmp_path, ["second"])
    write_section(tmp_path, ["third"])
    assert "My results" in card.read_text()
    assert read_section(tmp_path) == ["third"]


def test_no_card_is_created(tmp_path):
    write_section(tmp_path, ["first"])
    assert list(tmp_path.iterdir()) == []
