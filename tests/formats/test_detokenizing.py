"""Streamed text is what the tokenizer gives for all the tokens at once."""

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers

from jaxmodel.formats.detokenizing import TextStream, token_bytes
from jaxmodel.formats.tokenizer import Tokenizer, byte_assets

LETTERS = "ab é日🙂\ufffd"


def byte_fallback():
    """Llama 2's layout. A byte's id is its value."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def metaspace():
    pieces = ["▁", "▁a", *LETTERS.replace(" ", "")]
    tokenizer = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


TOKENIZERS = {
    "byte-level": Tokenizer(byte_assets()).backend,
    "byte-fallback": byte_fallback(),
    "metaspace": metaspace(),
}


def streamed(tokenizer, prompt, tokens):
    stream = TextStream(tokenizer, prompt)
    return [*map(stream.add, tokens), stream.flush()]


@pytest.mark.parametrize("name", TOKENIZERS)
@given(
    prompt=st.sampled_from(["", "a", "b a ", "a日日日", "🙂🙂é", "a\ufffd"]),
    words=st.lists(st.sampled_from([*LETTERS[:-1], " a", "<|endoftext|>"]), max_size=8),
)
@example(prompt="a日日日", words=["日", " a"])
@example(prompt="a\ufffd", words=[" a"])
def test_pieces_add_up_to_the_whole_text(name, prompt, words):
    tokenizer = TOKENIZERS[name]
    context, whole = (tokenizer.encode(text).ids for text in (prompt, prompt + "".join(words)))
    expected = tokenizer.decode(whole)[len(tokenizer.decode(whole[: len(context)])) :]
    assert "".join(streamed(tokenizer, context, whole[len(context) :])) == expected


@given(st.text(max_size=12), st.binary(max_size=4))
def test_invalid_bytes_read_as_python_reads_them(text, junk):
    data = junk + text.encode() + junk
    pieces = streamed(TOKENIZERS["byte-level"], list("naïve 日本語".encode()), data)
    assert "".join(pieces) == data.decode(errors="replace")


@pytest.mark.parametrize("name", ["byte-level", "byte-fallback"])
def test_a_character_waits_for_its_last_byte_and_an_unfinished_one_is_marked(name):
    pieces = streamed(TOKENIZERS[name], [], "日é".encode()[:-1])
    assert pieces == ["", "", "日", "", "\ufffd"]


def test_an_invalid_byte_after_streamed_bytes_loses_no_text():
    tokenizer = TOKENIZERS["byte-fallback"]
    word = tokenizer.token_to_id("▁a")
    assert "".join(streamed(tokenizer, [], [*"é".encode(), 0xFF, word, word])) == "é\ufffd a a"


@pytest.mark.parametrize("name", TOKENIZERS)
@given(text=st.text("ab日", max_size=12), stops=st.lists(st.text("ab日", min_size=1, max_size=3)))
def test_the_text_ends_before_the_first_stop_string_and_none_of_that_is_shown(name, text, stops):
    tokenizer, shown = TOKENIZERS[name], ""
    stream = TextStream(tokenizer, stops=stops)
    for token in tokenizer.encode(text).ids:
        shown += stream.add(token)
        if stream.stopped:
            break
    shown += stream.flush()
    read = next((text[:n] for n in range(len(text)) if any(x in text[:n] for x in stops)), text)
    starts = [read.index(stop) for stop in stops if stop in read]
    assert (shown, stream.stopped) == (read[: min(starts, default=None)], bool(starts))


def test_only_what_could_start_a_stop_string_is_held_back():
    stream = TextStream(TOKENIZERS["byte-level"], stops=["abc"])
    assert [stream.add(byte) for byte in b"xabxa"] == ["x", "", "", "abx", ""]
    assert stream.flush() == "a"


def test_a_stop_string_may_spell_a_special_token():
    stream = TextStream(TOKENIZERS["byte-level"], stops=["<|endoftext|>"])
    assert [stream.add(token) for token in (ord("<"), 256)] == ["", "<"]
    assert stream.stopped


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_tokens_bytes_add_up_to_the_text(name):
    tokenizer, text = TOKENIZERS[name], "b a é日🙂\ufffd<|endoftext|>"
    spelled = b"".join(token_bytes(tokenizer, token) for token in tokenizer.encode(text).ids)
    assert spelled.decode().removeprefix(" ") == text
    assert token_bytes(tokenizer, 10**6) == b""
