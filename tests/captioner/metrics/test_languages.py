import unicodedata

import pytest

from featshard.captioner.data import load_dataset
from featshard.captioner.metrics import evaluate

OTHER = {"other": "one more line of text"}


def report_of(caption, reference):
    return evaluate({"a": caption} | OTHER, {"a": [reference], "other": [OTHER["other"]]})


@pytest.mark.parametrize(
    "reference",
    [
        unicodedata.normalize("NFD", "Ein Mädchen läuft über die „Brücke“."),
        "एक ल\u095cका घास पर दौ\u095cता है।",
        "一只 狗 在 草地 上， 奔跑。",
        "一只狗在草地上奔跑。",
        "犬が芝生の上を走っている。",
        "สุนัขกำลังวิ่งบนสนามหญ้า",
        "¿Un perro corre por ahí?",
        "كلب يركض، على العشب؟",
        "L’homme qu’on voit près de l’eau.",
    ],
)
def test_a_reference_as_a_captioner_would_write_it_scores_full_marks(write, reference):
    [image] = load_dataset(write("a.json", {"a": reference})).images
    assert report_of(" ".join(image.captions[0]), reference).scores["CIDEr"] == pytest.approx(10)


def test_unspaced_text_is_scored_by_character_and_says_so():
    report = report_of("一只猫在草地上跑", "一只狗在草地上跑")
    assert report.per_image["ROUGE-L"][0] == pytest.approx(7 / 8)
    assert "tokens:ptb,characters" in report.signature
    assert "character by character" in report.warnings[-1]


@pytest.mark.parametrize("text", ["一只 狗 在 草地 上", "A red sign on the wall says 禁止吸烟区域"])
def test_words_that_have_spaces_stay_whole(text):
    assert "tokens:ptb|" in report_of(text, text).signature
