import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glmlaunch.core.rung import DRAFT_TYPES, KV_TYPES, NGRAM_TYPES, Rung, Spec
from glmlaunch.errors import BadInput


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("128k/93/Q5_1+MTP", "131072/93/q5_1+mtp"),
        ("65536/92/q8_0:q4_0+mtp3", "65536/92/q8_0:q4_0+mtp3"),
        ("32768/0/f16:f16+mtp2", "32768/0/f16+mtp"),
        ("32K/ALL/f16+none", "32768/all/f16+none"),
        ("32768/0/f16+ngram-mod+draft-mtp", "32768/0/f16+mtp+ngram-mod"),
        ("65536/92/q5_1", "65536/92/q5_1"),
        ("4096/0/f16+draft-eagle3", "4096/0/f16+draft-eagle3"),
        ("4096/0/f16+draft-simple8", "4096/0/f16+draft-simple8"),
    ],
)
def test_a_rung_has_one_printed_form(typed, shown):
    assert str(Rung.parse(typed)) == shown


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("32768/92", "CTX/NCMOE/KV"),
        ("0/0/f16", "not a context size"),
        ("99999999999/0/f16", "not a context size"),
        ("4096/-1/f16", "not a number of layers"),
        ("4096/0/q51", "Did you mean q5_1?"),
        ("4096/0/f16+mpt", "Did you mean mtp?"),
        ("4096/0/f16+ngram-mod3", "draft types only"),
        ("4096/0/f16+mtp0", "no usable draft length"),
        ("4096/0/f16+none+mtp", "joins none"),
    ],
)
def test_a_bad_rung_is_explained(typed, said):
    with pytest.raises(BadInput) as caught:
        Rung.parse(typed)
    assert said in f"{caught.value.message} {caught.value.hint}"


@st.composite
def rungs(draw):
    drafts = draw(st.lists(st.sampled_from(DRAFT_TYPES), max_size=1))
    ngrams = sorted(draw(st.sets(st.sampled_from(NGRAM_TYPES), max_size=2)))
    spec = Spec((*drafts, *ngrams), draw(st.integers(1, 40)) if drafts else 2)
    kv = st.sampled_from(list(KV_TYPES))
    return Rung(draw(st.integers(1, 2**31 - 1)), draw(st.just("all") | st.integers(0, 999)), draw(kv), draw(kv), spec)


@given(rungs())
def test_a_rung_reads_back_from_its_text_and_its_folder(rung):
    assert Rung.parse(str(rung)) == Rung.parse(str(rung).upper()) == Rung.from_folder(rung.folder) == rung


@given(
    st.from_regex(r"[0-9k²]{0,6}/[0-9al]{0,3}/(f16|q8_0|:){0,3}(\+(mtp|none|draft-|x|-|[0-9]){0,4})*", fullmatch=True)
)
def test_near_misses_are_rungs_or_bad_input(text):
    with contextlib.suppress(BadInput):
        rung = Rung.parse(text)
        assert Rung.parse(str(rung)) == rung
