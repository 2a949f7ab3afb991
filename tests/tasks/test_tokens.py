"""Token classifiers, language models and sequence-to-sequence models."""

import pytest
import torch
import transformers as hf
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from lightning_ood.model.pooling import perplexity
from tests.modules import Stepping, train_and_test
from tests.networks import assert_close
from tests.support import trainer

WORDS = 40
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}


def sentences(count, seed, far=False):
    """Each word is one or two above the last. Far sentences have other words, in any order."""
    generator, found = torch.Generator().manual_seed(seed), []
    for length in torch.randint(5, 11, (count,), generator=generator):
        steps = torch.randint(1, 20 if far else 3, (length,), generator=generator)
        found.append((steps.cumsum(0) + len(found)) % 19 + (21 if far else 1))
    return found


def batches(texts, labels=None, side="right", size=32):
    def collate(rows):
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
        batch = {"input_ids": ids, "attention_mask": (ids != 0).long()}
        return batch | ({"labels": labels(ids).where(ids != 0, -100)} if labels else {})

    return DataLoader(texts, size, collate_fn=collate)


def wrapped(network):
    return Stepping(lambda m, batch: m.model(**batch).loss, model=network)


def trained(network, labels, side="right"):
    data = [batches(sentences(n, n), labels, side) for n in (256, 64, 48)]
    far = batches(sentences(40, 1, far=True), side=side)
    return train_and_test(model := wrapped(network), *data, far), model


def assert_served(model, ood, side="right"):
    (batch,) = batches(sentences(48, 48), side=side, size=48)
    suite = DetectorSuite.load("checkpoints/ood.safetensors")
    p_value = GuardedModel(model, suite)(**batch).p_value
    torch.testing.assert_close(p_value, ood.p_values["id"], rtol=0, atol=0.016)


def tagger():
    return hf.BertForTokenClassification(hf.BertConfig(**SIZES, num_labels=3))


def test_a_sequence_classifier_that_is_given_its_labels():
    def data(count):
        return [x | {"labels": x["input_ids"][:, 0] % 2} for x in batches(sentences(count, count))]

    model = wrapped(hf.BertForSequenceClassification(hf.BertConfig(**SIZES)))
    loaders = (DataLoader(data(count), None) for count in (256, 64, 48))
    ood, logged = train_and_test(model, *loaders, batches(sentences(40, 1, far=True)))
    assert logged["far/combined/auroc"] > 0.9
    assert "id/combined/aurc" in logged
    assert_served(model, ood)


def test_a_token_classifier():
    (ood, logged), model = trained(tagger(), lambda ids: ids % 3)
    assert ood.suite.task == "tokens"
    assert logged["far/combined_per_sequence/auroc"] > 0.95
    assert "id/combined/aurc" in logged
    assert_served(model, ood)
    # Each sentence on its own has no padding.
    inside, outside = (
        [-model.model(ids[None]).logits[0].amax(1).detach() for ids in texts]
        for texts in (sentences(48, 48), sentences(40, 1, far=True))
    )
    assert_close(ood.scores["id"]["max_logit"], torch.stack([each.mean() for each in inside]))
    inside, outside = torch.cat(inside), torch.cat(outside)
    expected = roc_auc_score([0] * len(inside) + [1] * len(outside), torch.cat([inside, outside]))
    assert logged["far/max_logit/auroc"] == pytest.approx(expected, abs=0.005)
    assert expected > 0.7


def test_each_token_has_a_score_and_may_be_labelled_ood():
    class Keeping(Stepping):
        def test_step(self, batch):
            logits = self.model(batch["input_ids"], batch["attention_mask"]).logits
            scores, real = ood.batch_scores()["max_logit"], batch["attention_mask"].bool()
            assert scores[~real].isnan().all()
            assert_close(scores[real], -logits.amax(2)[real])
            kept.append(torch.stack([scores[real], batch["labels"][real] == 9]))

    def data(count):
        return batches(sentences(count, count), lambda ids: (ids % 3).where(ids != 7, 9))

    kept, ood = [], OODCallback(reference_data=data(96), ood_label=9)
    (logged,) = trainer(ood).test(Keeping(None, model=tagger()), data(48))
    expected = roc_auc_score(*torch.cat(kept, 1).flip(0))
    assert logged["ood_test/unknown/max_logit/auroc"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_causal_language_model(side):
    (ood, logged), model = trained(hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)), lambda x: x, side)
    assert ood.suite.task == "language_model"
    assert logged["far/combined/auroc"] > 0.95
    assert logged["far/perplexity/auroc"] > 0.95
    assert_served(model, ood, side)
    alone = [model.model(ids[None], labels=ids[None]).loss.exp() for ids in sentences(48, 48)]
    assert_close(ood.scores["id"]["perplexity"], torch.stack(alone))


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_last_real_token_is_pooled(side):
    network = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)).eval()
    train, test = sentences(64, 0), sentences(20, 1)
    ood = OODCallback(["knn", "perplexity"], pool="last", reference_data=batches(train, side=side))
    trainer(ood).test(wrapped(network), batches(test, lambda ids: ids, side))
    train, test = (
        torch.cat([network.model(ids[None])[0][:, -1] for ids in texts]).detach()
        for texts in (train, test)
    )
    expected = DetectorSuite(["knn"]).fit(train).score(test)["knn"]
    torch.testing.assert_close(ood.scores["id"]["knn"], expected, rtol=0, atol=1e-3)


def test_perplexity_makes_nothing_as_wide_as_the_vocabulary():
    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            if function.__name__ in ("float", "logsumexp", "log_softmax", "clone"):
                widths.append(args[0].shape[-1])
            return function(*args, **(kwargs or {}))

    widths, logits, ids = [], torch.randn(2, 4, 50_000).half(), torch.randint(50_000, (2, 4))
    with Sizes():
        found = perplexity(logits, ids, torch.ones(2, 4, dtype=torch.bool))
    losses = torch.nn.functional.cross_entropy(
        logits[:, :-1].mT.float(), ids[:, 1:], reduction="none"
    )
    assert_close(found[:, 0], losses.mean(1).exp())
    assert max(widths) < 5000


def test_a_masked_language_model_has_no_perplexity():
    with pytest.warns(UserWarning, match="does not know"):
        (ood, logged), _ = trained(hf.BertForMaskedLM(hf.BertConfig(**SIZES)), lambda ids: ids)
    assert "perplexity" not in ood.scores["id"]
    assert logged["far/combined/auroc"] > 0.9


def test_a_sequence_to_sequence_model_is_read_at_its_encoder():
    config = hf.T5Config(
        vocab_size=WORDS,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    with pytest.warns(UserWarning, match=r"only 'model\.encoder'"):
        (ood, logged), model = trained(hf.T5ForConditionalGeneration(config), lambda ids: ids + 1)
    assert logged["far/combined/auroc"] > 0.9
    assert_served(model, ood)
    trainer(other := OODCallback()).test(model, batches(sentences(48, 48), lambda ids: 39 - ids))
    assert_close(other.scores["id"]["combined"], ood.scores["id"]["combined"])
