import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from featshard.extract.concepts.calibration import calibrate, fit_calibration
from featshard.extract.concepts.noisy_or import cross_entropy, evidence
from featshard.extract.concepts.quality import average_precision
from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.pipelines import borrow_concepts, extract, show, train_concepts
from featshard.pipelines.viewing import findings
from featshard.pipelines.viewing import show as pictures
from featshard.store import FeatshardError, FeatureStore
from featshard.store.errors import ConflictError
from featshard.store.snapshot import Snapshot
from featshard.store.upkeep.vacuum import vacuum
from tests.support.photos import featshard, write_images
from tests.support.scenes import subject, write_captions, write_store


@pytest.fixture
def store(tmp_path):
    return write_store(tmp_path / "store", range(108))


@pytest.fixture
def captions(tmp_path):
    return write_captions(tmp_path / "captions.json", range(72), range(72, 90), range(90, 108))


def best_of(store, image, part):
    names, concepts = store.version("concepts").names, store.get(image, "concepts")
    everywhere = {"hill", "runs"}
    words = [names["words"][word] for word in concepts["words"] if names["parts_of_speech"][word] == part]
    return next(word for word in words if word not in everywhere)


@pytest.mark.parametrize("source", ["regions", "grid"])
def test_words_and_attributes_are_learned_and_old_concepts_stay(store, captions, source):
    earlier = FeatureStore.open(store).version("concepts").id
    report = train_concepts(store, captions, source=source)
    assert (report.learned_from, report.written) == (72, 108)
    assert (
        report.validation.average_precision["adjective"]
        == 1
        > 2 * report.frequency_baseline.average_precision["adjective"]
    )
    vacuum(store)
    trained = FeatureStore.open(store)
    assert trained.get("scene1", earlier)["words"].tolist() == [1, 3]
    for number in range(0, 108, 5):
        concepts = trained.get(f"scene{number}", "concepts")
        assert " ".join(best_of(trained, f"scene{number}", part) for part in ("adjective", "noun")) == subject(number)
        assert trained.names("concepts", "attributes")[concepts["attributes"][0]] == subject(number).split()[0]
        assert (np.diff(concepts["scores"]) <= 0).all()
    assert train_concepts(store, captions, source=source).version == report.version


def test_a_training_images_captions_do_not_reach_its_own_concepts(store, captions, tmp_path):
    other = shutil.copytree(store, tmp_path / "other")
    train_concepts(store, captions)
    content = json.loads(captions.read_text())
    # Two images of one fold swap captions, which leaves every word's frequency as it was.
    folds = ConceptRecipe.of_store(Snapshot(store)).learned_from()
    fold_of = [folds[FeatureStore.open(store).image(f"scene{number}").digest] for number in range(72)]
    twin = next(number for number in range(72) if fold_of[number] == fold_of[0] and subject(number) != subject(0))
    first, second = content["images"][0], content["images"][twin]
    first["sentences"], second["sentences"] = second["sentences"], first["sentences"]
    captions.write_text(json.dumps(content))
    train_concepts(other, captions)
    outsider = next(number for number in range(72) if fold_of[number] != fold_of[0])
    for number, is_same in ((0, True), (outsider, False)):
        scores = [FeatureStore.open(each).get(f"scene{number}", "concepts")["scores"] for each in (store, other)]
        assert np.array_equal(*scores) == is_same


def test_another_store_borrows_the_detector(store, captions, tmp_path):
    borrower = write_store(tmp_path / "borrower", [3, 200], groups=["regions", "grid"], folder="new")
    with pytest.raises(FeatshardError, match="no trained concept detector"):
        borrow_concepts(borrower, store)
    featshard("train-concepts", store, "--captions", captions)
    assert borrow_concepts(borrower, store) == 2
    np.testing.assert_equal(*(FeatureStore.open(each).get("scene3", "concepts") for each in (store, borrower)))
    assert best_of(FeatureStore.open(borrower), "scene200", "noun") == subject(200).split()[1]
    with pytest.raises(ConflictError, match="model: other in the store, generated now"):
        borrow_concepts(write_store(tmp_path / "unlike", [1], model="other"), store)


def test_extract_applies_the_detector_to_new_images(tmp_path):
    folder, store = write_images(tmp_path / "photos", 6), tmp_path / "store"
    options = {"preset": "compact", "backbone": "resnet18.a1_in1k"}
    extract(folder, store, **options)
    for name, numbers in (("train", "0123"), ("val", "45"), ("test", "")):
        (tmp_path / f"{name}.txt").write_text("".join(f"{number}.png\n" for number in numbers))
    rows = [f"{number}.png,a {'red dog' if number != 1 else 'blue cat'}\n" for number in range(6)]
    (tmp_path / "captions.csv").write_text("image,caption\n" + "".join(rows))
    train_concepts(store, tmp_path / "captions.csv", splits=tmp_path)
    new = write_images(tmp_path / "new", 1, first=9)
    assert extract(new, store, **options).extracted == 1
    extract(new, tmp_path / "second", **options)
    borrow_concepts(tmp_path / "second", store)
    made, borrowed = (FeatureStore.open(each).get("9", "concepts") for each in (store, tmp_path / "second"))
    assert all(np.allclose(made[field], borrowed[field], atol=1e-5) for field in borrowed)
    with (
        mock.patch.object(findings, "LEAST_SCORE", 0),  # four pictures of noise teach nothing sure
        mock.patch.object(pictures, "draw_boxes", wraps=pictures.draw_boxes) as drawing,
    ):
        show(store, "9", tmp_path / "9.png")
    _, boxes, footer = drawing.call_args.args
    assert all(box.text.startswith("red* ") for box in boxes if box.text)
    assert "weakly supervised" in footer[-1]
    with pytest.raises(ConflictError, match=r"grid of .* were made by another recipe"):
        extract(new, store, preset="compact", features=["concepts"])


def test_too_few_captions(store, tmp_path):
    with pytest.raises(FeatshardError, match="too small"):
        train_concepts(store, write_captions(tmp_path / "few.json", range(2), [2], []))


def test_noisy_or_is_exact_and_safe_at_the_extremes():
    logits = torch.tensor([[[0.5, -60, 60], [-1, -60, 60], [9, 9, 9]]], requires_grad=True)
    evidences = evidence(logits, torch.tensor([[True, True, False]]))
    assert 1 - (-evidences[0, 0]).exp().item() == pytest.approx(1 - torch.tensor([-0.5, 1]).sigmoid().prod().item())
    loss = cross_entropy(evidences[:, 1:], torch.tensor([[True, False]]))
    loss.backward()
    assert loss.item() == pytest.approx(60 - np.log(2) + 120, rel=1e-4)
    assert logits.grad[0, 0, 1:].tolist() == pytest.approx([-0.5, 1], rel=1e-3)


def test_calibrated_scores_are_precisions():
    torch.manual_seed(0)
    log_odds = torch.randn(20_000, 1) * 2
    truth = (0.5 * log_odds - 1).sigmoid()
    evidences = torch.nn.functional.softplus(log_odds).expand(-1, 2)
    present = torch.cat([torch.rand(20_000, 1) < truth, torch.zeros(20_000, 1, dtype=torch.bool)], dim=1)
    scores = calibrate(evidences, fit_calibration(evidences, present))
    assert (scores[:, :1] - truth)[log_odds < 5].abs().max() < 0.03
    assert 0 < scores[:, 1].mean() < 0.01


def test_average_precision():
    present = np.array([True, False, True, False])
    assert average_precision(np.array([4, 3, 2, 1]), present) == pytest.approx((1 + 2 / 3) / 2)
    assert average_precision(np.zeros(4), present) == 0.5
