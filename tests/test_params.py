"""Reading params.yaml: its defaults and shorthands, and the messages for its mistakes."""

from pathlib import Path

import pytest

from fitgap.config.params import DataConfig, Protocol, RunConfig, SplitConfig
from fitgap.config.parsing import load_params
from fitgap.config.recipe import Recipe
from fitgap.errors import UserError
from fitgap.training import hardware
from fitgap.training.hardware import choose_device
from support import REPOSITORY, fashion, train

DATA_SECTION = "data: {source: xor}\n"


def load(text):
    Path("params.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_params()


def load_study(keys):
    return load(f"{DATA_SECTION}studies:\n  a: {{{keys}}}\n").studies["a"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("wieght_decay: 1", r"studies\.a\.wieght_decay: unknown key. Did you mean weight_decay\?"),
        ("sweep: {epoch: [1]}", r"sweep\.epoch: unknown key. Did you mean epochs\?"),
        ("epochs: many", r'a\.epochs: should be a valid integer, not "many"'),
        ("epochs: 2.5", r"a\.epochs: should be a valid integer, not 2.5"),
        ("weight_decay: true", r"a\.weight_decay: should be a number, not true"),
        ("weight_decay: .nan", r"a\.weight_decay: should be a finite number"),
        ("sweep: {weight_decay: [1, -1]}", r"sweep\.weight_decay: .* or equal to 0, not -1"),
        ("sweep: {weight_decay: []}", r"sweep\.weight_decay: should list one value or more"),
        ("sweep: {weight_decay: 0.1}", r"sweep\.weight_decay: should list one value or more"),
        ("sweep: {weight_decay: [1, null]}", r"sweep\.weight_decay: should be a valid number"),
        ("sweep: {weight_decay: [1e-4, '0.0001']}", r"sweep\.weight_decay: a value is repeated"),
        ("weight_decay: 1, sweep: {weight_decay: [2]}", "also set outside sweep"),
        ("sweep: {seed: [1, 2]}", r"sweep\.seed: cannot be swept"),
        ("sweep: {channels: [[4], [8]]}", r"sweep\.channels: has no effect"),
        ("model: convent", r"a\.model: .*Did you mean convnet\?"),
        ("model: linear., optimizer: exact", r"a\.model: .*Did you mean linear\?"),
        ("model: LINEAR", r"a\.model: .*Did you mean linear\?"),
        ("features: HOG", r"a\.features: .*Did you mean hog\?"),
        ("model: mlp, optimizer: exact", "needs model: linear. Train model: mlp with .* sgd"),
        ("loss: hinge, optimizer: exact", "logistic, squared_hinge or squared.*optimizer: sgd"),
        ("optimizer: exact, augment: [flip]", "augment needs optimizer: sgd"),
        ("optimizer: adamw, penalty: l1", "adamw decays weights without a penalty"),
        ("loss: squared, label_smoothing: 0.1", "need loss: cross_entropy"),
        ("model: convnet, features: hog", "learns its own features"),
        ("seeds: 1000, folds: 100", "makes 100,000 trials; the most is 50,000"),
        ("folds: 3, random_splits: 3", "Keep one of them"),
    ],
)
def test_a_mistake_in_a_study_is_refused_by_its_key(keys, message):
    with pytest.raises(UserError, match=message):
        load_study(keys)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "studies: needs at least one study"),
        ("studies: {a: {}}", r"data\.source: is missing"),
        (DATA_SECTION + "studys: {a: {}}", r"studys: unknown key. Did you mean studies\?"),
        (DATA_SECTION + "studies: {'a; rm': {}}", "a study's name is a word"),
        (DATA_SECTION + "studies: {a: {}, A: {}}", "differ only in case"),
        (
            DATA_SECTION + "studies: {a: {}}\nsplit: {test: 20}",
            r"split\.test: should be less than 1",
        ),
        (DATA_SECTION + "studies: {a: {}}\nrun: {device: gpu}", r"run\.device: should be 'auto'"),
        (DATA_SECTION + "studies:\n\ta: {}", "(?s)not valid YAML.*line 3"),
        (DATA_SECTION + "studies: {a: {epochs: 1, epochs: 2}}", "duplicate key"),
    ],
)
def test_a_mistake_in_the_file_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_spellings_of_a_number_are_one_number():
    settings = {
        load_study(f"weight_decay: {text}").settings for text in ("1e-4", "0.0001", '"1e-4"')
    }
    assert settings == {(Recipe(weight_decay=0.0001),)}


def test_crlf_and_a_byte_order_mark_read_the_same():
    clean = (REPOSITORY / "params.yaml").read_bytes()
    assert load(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n")) == load(clean)


def test_settings_are_the_product_of_the_lists():
    settings = load_study("sweep: {loss: [logistic, hinge], weight_decay: [0, 1]}").settings
    assert [(recipe.loss, recipe.weight_decay, recipe.optimizer) for recipe in settings] == [
        ("logistic", 0, "exact"),
        ("logistic", 1, "exact"),
        ("hinge", 0, "sgd"),
        ("hinge", 1, "sgd"),
    ]


def test_keys_that_nothing_reads_are_noticed():
    study = load_study("optimizer: exact, epochs: 5, hidden: [4], loss: squared")
    assert study.unused_keys == ("epochs", "hidden")


def test_asking_for_epochs_implies_descent():
    assert load_study("epochs: 3").settings[0].optimizer == "sgd"


def test_a_stored_recipe_reads_back_the_same():
    recipe = load_study("model: convnet, augment: true, early_stopping: true, hidden: 7").settings[
        0
    ]
    assert (recipe.augment, recipe.early_stopping, recipe.hidden) == (("flip", "shift"), 5, (7,))
    assert Recipe.model_validate(recipe.model_dump(mode="json")) == recipe


@pytest.mark.parametrize(("has_gpu", "expected"), [(True, "cuda"), (False, "cpu")])
def test_auto_takes_a_gpu_where_there_is_one(monkeypatch, has_gpu, expected):
    monkeypatch.setattr(hardware, "gpu_fault", lambda: None if has_gpu else hardware.NO_GPU)
    assert choose_device(RunConfig()) == expected
    assert choose_device(RunConfig(device="cpu")) == "cpu"


def test_the_docs_describe_every_key():
    page = (REPOSITORY / "docs/reference/params.md").read_text()
    keys = [
        key
        for section in (DataConfig, SplitConfig, RunConfig, Protocol, Recipe)
        for key in section.model_fields
    ]
    assert [key for key in keys if f"`{key}`" not in page] == []


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: " + "[" * 2000 + "]" * 2000, "nested too deeply"),
        ("data: &a {source: *a}", "alias"),
        ("data: {source: &a [*a]}", "alias"),
        (ALIASES, "alias"),
        ("data: {source: 2024-13-01}", "not valid YAML"),
        ("data: {source: {2024-01-01: 1}}\nstudies: {a: {}}", r"data\.source: should be"),
        ("data:\n  source:\u00a0xor\n  samples: 50", "line 2 has a no-break space"),
        ("data:\n  source\u00a0: xor", "line 2 has a no-break space"),
        ("data:\n\u00a0\u00a0source: xor", "line 2 has a no-break space"),
        ("data:\n  source: xor\u202f# why", "line 2 has a narrow no-break space"),
        ("data:\n  exclude: [a,\u00a0b]", "line 2 has a no-break space"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_strange_yaml_is_refused_by_its_cause(text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_a_no_break_space_may_stand_within_a_value_or_a_comment():
    text = "data:\n  source: my\u00a0photos  # note\u00a0: x\n  exclude: ['a,\u00a0b']\n"
    data = load(text + "studies: {a: {}}").data
    assert (data.source, data.exclude) == ("my\u00a0photos", ("a,\u00a0b",))


@pytest.mark.parametrize(
    "keys",
    [
        {"model": "mlp", "hidden": [10**12]},
        {"model": "mlp", "hidden": [10**30]},
        {"model": "mlp", "width": 1e308},
        {"model": "convnet", "channels": [10**6, 10**7]},
    ],
)
def test_a_network_that_is_larger_than_the_memory_is_refused(keys):
    with pytest.raises(UserError, match=r"hidden .* does not fit into"):
        train(fashion(), **keys)
