import pytest

from hardneg.experiments.config.recipe import OptimizerSettings, Recipe
from hardneg.experiments.config.request import RECIPES, RecipeRequest, apply
from hardneg.experiments.config.yaml_files import parse_yaml, to_yaml
from hardneg.experiments.training.optimizer import learning_rate
from hardneg.miners import InputError
from hardneg.orchestration import cli


def recipe(name, *overrides):
    return RecipeRequest.parse(str(name), overrides).recipe()


@pytest.mark.parametrize("name", RECIPES)
def test_built_in_recipes_resolve_and_have_a_baseline(name):
    resolved = recipe(name, "epochs=1")
    assert Recipe.resolve(parse_yaml(to_yaml(resolved), "saved")) == resolved
    assert Recipe.resolve(apply(resolved.model_dump(), resolved.baseline)) != resolved
    assert name in cli.RECIPES.split(", ")


def test_values_mean_what_was_typed():
    typed = recipe(
        "text",
        "inputs.query_prompt=query: ",
        "optimizer.clip_value=none",
        "planner={use: dss, k: None}",
        "name=2027-13-45",
    )
    assert typed.inputs["query_prompt"] == "query: " and typed.name == "2027-13-45"
    assert typed.optimizer.clip_value is None and typed.planner["k"] is None
    assert recipe("sample4geo", "inputs.augmentation=none").inputs["augmentation"] == "none"


def test_the_warm_ups():
    assert (
        recipe("sample4geo").planner["warmup"]
        == recipe("earth", "planner.use=dss", "planner.warmup=gps").planner["warmup"]
        == "gps"
    )


def test_another_part_drops_the_old_settings_and_the_same_part_keeps_them():
    assert recipe("earth", "planner.k=4", "planner.use=gps").planner == {"use": "gps", "k": 4, "pool": None}
    assert recipe("earth", "planner=random").planner == {"use": "random", "smallest": None}
    assert recipe("sample4geo", "planner.use=dss") == recipe("sample4geo")


def test_a_file_extends_a_recipe_and_finds_its_manifest_beside_itself(tmp_path):
    (tmp_path / "mine.yaml").write_text("\ufeffextends: earth\r\ndata.manifest: a.csv\r\noptimizer: {lr: 1e-4}\r\n")
    mine = recipe(tmp_path / "mine.yaml", "inputs.size=[8, 12]")
    assert (mine.data.manifest, mine.optimizer.lr, mine.inputs["size"]) == (str(tmp_path / "a.csv"), 1e-4, [8, 12])
    assert mine.planner == recipe("earth").planner


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epoch=3", "Unknown key epoch. Did you mean 'epochs'"),
        ("data.manifets=a", "Unknown key data.manifets. Did you mean 'data.manifest'"),
        ("planner.K=3", "Unknown key planner.K.*planner.pool"),
        ("planner.use=ds", "Unknown planner.use 'ds'. Did you mean 'dss'"),
        ("planner={use: dss, k: 9, pool: 8}", r"planner \(dss\): k \(9\) cannot exceed pool \(8\)"),
        ("planner.k=8", "Unknown key planner.k. planner.k is a setting of planner.use=dss"),
        ("planner={use: dss, warmup: gsp}", "planner.warmup: Input should be 'random' or 'gps', not 'gsp'"),
        ("epochs=0", "epochs: Input should be greater than or equal to 1, not 0"),
        ("optimizer.lr=fast", "optimizer.lr: Input should be a valid number"),
        ("inputs.size=big", "inputs.size: Input should be a valid integer"),
        ("encoder.use=timm", "encoder.name is required"),
        ("encoder={use: text, name: x}", "Set inputs.use=text"),
        ("encoder.use=nowhere:Net", "cannot import nowhere:Net"),
        ("encoder.use=os:system", "must be a subclass of torch.nn.Module"),
        ("planner=3", "planner"),
        ("growth.limit=64", "Set growth=null"),
        ("growth.limt=64", "Did you mean 'growth.limit'"),
        ("data.otherwise=unknown", "give data.verdicts"),
        ("objective.use=soft-thresholds", "goes with localization"),
        ("epochs", "written key=value"),
    ],
)
def test_bad_settings_name_the_key(override, message):
    with pytest.raises(InputError, match=message):
        recipe("earth", override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs: 1\nepochs: 2", "line 2.*given twice"),
        ("epochs: [1", "not valid YAML"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("- 1", "must hold a recipe"),
        ("extends: bad.yaml", "extends itself"),
    ],
)
def test_bad_files(text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        recipe(tmp_path / "bad.yaml")


def test_the_rate_warms_up_and_then_falls_along_a_cosine():
    rates = [learning_rate(OptimizerSettings(lr=1, warmup=0.2), step / 10, (step + 1) / 10) for step in range(10)]
    assert rates[:3] == [0.5, 1, 1] and rates[6] == pytest.approx(0.5) and 0 < rates[-1] < 0.05


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], {"use": "graph"}),
        (["planner.pool=4"], {"use": "graph", "pool": 4}),
        (["planner.use=dss"], {"use": "dss", "switch_epoch": 3, "refresh_every": 2}),
        (
            ["planner.use=dss", "planner.warmup=gps", "planner.pool=40"],
            {"use": "dss", "switch_epoch": 3, "warmup": "gps", "pool": 40},
        ),
        (["planner.use=graph"], {"use": "graph"}),
        (["planner.use=gps", "planner.k=4"], {"use": "gps", "k": 4}),
    ],
)
def test_dss_is_selected_by_its_name(overrides, expected):
    assert RecipeRequest.parse("earth", overrides).recipe().planner.items() >= expected.items()


def test_naming_dss_keeps_a_files_planner_settings_and_drops_the_graphs(tmp_path):
    for given, kept in {"pool: 32": 32, "group: 8, pool: 32": None}.items():
        (tmp_path / "recipe.yaml").write_text(f"extends: earth\nplanner: {{{given}}}")
        assert recipe(str(tmp_path / "recipe.yaml"), "planner.use=dss").planner.items() >= {
            ("pool", kept),
            ("switch_epoch", 3),
        }


def test_numbers_with_leading_zeros_are_not_octal(tmp_path):
    (tmp_path / "recipe.yaml").write_bytes(b"\xef\xbb\xbfname: 007\r\nseed: 010\r\n")
    recipe = RecipeRequest.parse(str(tmp_path / "recipe.yaml")).recipe()
    assert (recipe.name, recipe.seed) == ("007", 10)
