from tests.networks import Wrapper, assert_features, body, network, plain, run


def test_encoder_without_labels_or_head():
    model = Wrapper(lambda m, x: m.body(x), body=body())
    ood, logged = run(model, lambda x, y: ())
    assert_features(ood, model.body)
    assert logged["far/combined/auroc"] > 0.9 > logged["far/creds"]
    projected = network(plain, 6)
    assert_features(run(projected, lambda x, y: (x,), task="embedding")[0], projected)
    autoencoder = network(plain, 8)
    assert_features(run(autoencoder, lambda x, y: (), layer="body")[0], autoencoder.body)
