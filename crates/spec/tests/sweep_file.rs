//! Tests sweep file parsing, error messages, and the stability of task ids.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use mcctl_spec::{
    Augmentation, ConfigError, DataSummary, Digest, ImageShape, Plan, PlanInputs, SweepFile, TaskId, codec,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn build_plan(sweep_toml: &str) -> Result<Plan, ConfigError> {
    build_plan_with_default_augmentation(sweep_toml, Augmentation::PAPER)
}

fn build_plan_with_default_augmentation(
    sweep_toml: &str,
    augmentation: Augmentation,
) -> Result<Plan, ConfigError> {
    let data_summary = DataSummary {
        source: "cifar10".into(),
        digest: Digest::hash_bytes(b"images"),
        shape: ImageShape { height: 32, width: 32, channel_count: 3 },
        class_names: (0..10).map(|class| class.to_string()).collect(),
        image_count: 60_000,
        test_image_count: 10_000,
    };
    let weight_digests =
        HashMap::from([("a".into(), Digest::hash_bytes(b"w")), ("b".into(), Digest::hash_bytes(b"w"))]);
    SweepFile::parse(Path::new("sweep.toml"), sweep_toml)?.build_plan(&PlanInputs {
        weight_digests,
        augmentation,
        ..PlanInputs::new(data_summary)
    })
}

fn list_task_ids(sweep_toml: &str) -> BTreeSet<TaskId> {
    let plan = build_plan(sweep_toml).unwrap();
    let checkpoints = (0..plan.runs.len()).flat_map(|run_index| {
        (0..=plan.get_schedule(run_index).last_epoch()).map(move |epoch| (run_index, epoch))
    });
    let task_ids: Vec<_> = checkpoints
        .flat_map(|(run_index, epoch)| plan.list_dependent_tasks(run_index, epoch))
        .map(|task_index| plan.compute_task_id(task_index))
        .collect();
    let distinct_task_ids = BTreeSet::from_iter(task_ids.iter().copied());
    assert_eq!(distinct_task_ids.len(), task_ids.len(), "a plan lists each task once");
    distinct_task_ids
}

#[test]
fn each_error_names_its_key_line_and_fix() {
    let oversized_grid =
        format!("[grid]\nseed = {:?}\n'train.epochs' = {:?}", Vec::from_iter(0..200), Vec::from_iter(0..100));
    let cases = [
        ("[train]\nlerning_rate = 0.1", 2, "`train.lerning_rate`", "`train.learning_rate`"),
        ("[train]\nlr = 0.1", 2, "`train.lr`", "`train.learning_rate`"),
        ("[train]\nbatch = 8", 2, "`train.batch`", "`train.batch_size`"),
        ("[train]\ndropout = 0.1", 2, "`train.dropout`", "`model.dropout`"),
        ("\n\n[trian]\nepochs = 1", 3, "`trian`", "`train`"),
        ("epochs = 1", 1, "`epochs`", "`train.epochs`"),
        ("[train]\nmomentum = 0.9", 2, "`train.momentum`", "epochs, batch_size"),
        ("[model]\ndropout = 1.0", 2, "`model.dropout` cannot be 1.0", "0.0 to 0.999"),
        ("[train]\nl2 = nan", 2, "`train.l2` cannot be NaN", "a number from"),
        ("[train]\nlearning_rate = inf", 2, "`train.learning_rate` cannot be inf", "a number from"),
        ("[train]\nepochs = 2.5", 2, "`train.epochs`", "an integer"),
        ("[train]\nepochs = \"2\"", 2, "the string \"2\"", "an integer"),
        ("[train]\naugment = 'yes'", 2, "`train.augment` cannot be the string", "true, false, or a table"),
        ("[train]\naugmentation = true", 2, "`train.augmentation`", "`train.augment`"),
        ("[train]\naugment = { flips = true }", 2, "`train.augment.flips`", "`train.augment.flip`"),
        ("[train]\naugment = { shift = 4 }", 2, "`train.augment.shift` cannot be 4", "0.0 to 0.5"),
        ("[grid]\n'train.augment' = [{ turn = 5 }]", 2, "unknown key `turn`", "rotation = 15"),
        ("[grid]\n'train.augment' = [{ flip = 1 }]", 2, "key `flip` cannot be 1", "true or false"),
        ("seed = -1", 1, "`seed`", "from 0"),
        ("[grid]\n\"train.l2\" = []", 2, "`train.l2` cannot be an empty list", "at least one"),
        ("[grid]\n\"train.l2\" = [\n0.1,\n-1]", 4, "`train.l2` cannot be -1", "from 0.0"),
        ("[grid]\nl2 = [0.1]", 2, "`l2`", "`train.l2`"),
        ("[grid]\n\"data.folds\" = [1]", 2, "`data.folds` cannot be set here", "[grid] takes"),
        ("[grid]\n\"train.l2\" = [1]\ntrain.l2 = [2]", 3, "twice", "remove the duplicate"),
        (
            "[train]\nepochs = 3\n[variability]\nepochs = [1, 5]",
            4,
            "`variability.epochs`",
            "`train.epochs` to 5",
        ),
        ("[grid]\n'train.epochs' = [9, 2]\n[shuffle]\nepochs = 5", 4, "ends at epoch 2", "raise"),
        ("[accuracy]\nfolds = [6]", 2, "`accuracy.folds`", "0 to 5"),
        (
            "[model]\nchannels = [[1], [1], [1], [1], [1], [1]]",
            2,
            "`model.channels` has 6 groups",
            "at most 5",
        ),
        ("[model]\nchannels = [64, 64]", 2, "`model.channels`", "list of groups"),
        ("[model]\ndropout = [0.5, 0.2]", 2, "2 rates, for 6 layers", "[grid]"),
        ("[model]\nweights = 'a'", 2, "`model.weights`", "set `data.folds` to 1"),
        ("[cluster]\ndevice = 'gpu'", 2, "`cluster.device`", "\"cuda\""),
        ("[saturation]\nneurons = [300]", 2, "the last layer has 256", "fewer"),
        ("[[variant]]\nseed = 1", 1, "no `name`", "set `name`"),
        ("[variant]\nname = 'x'", 1, "`variant`", "double brackets"),
        ("[[variant]]\nname = 'x'\ndata.folds = 2", 3, "`data.folds`", "a variant takes"),
        ("name = “paper”", 1, "not valid TOML", "straight quotes"),
        (&oversized_grid, 2, "120000 models", "`seed`"),
    ];
    for (sweep_toml, expected_line_number, expected_problem, expected_fix) in cases {
        let error = build_plan(sweep_toml).expect_err(sweep_toml);
        assert_eq!(error.line.as_ref().map(|(number, _)| *number), Some(expected_line_number), "{error}");
        assert!(
            error.problem.contains(expected_problem) && error.suggested_fix.contains(expected_fix),
            "{error}"
        );
    }
}

#[test]
fn only_similar_keys_are_suggested() {
    for (key, expected_fix) in [
        ("model.activation", "[model] takes channels, dropout, noise, weights"),
        ("model.position", "[model] takes"),
        ("train.batch_norm", "[train] takes"),
        ("train.l1", "[train] takes"),
        ("activation", "the top-level names are name, seed, data, model, train,"),
        ("training", "did you mean `train`?"),
        ("dataset", "did you mean `data`?"),
        ("model.drop", "did you mean `model.dropout`?"),
        ("train.augment.rotate", "did you mean `train.augment.rotation`?"),
        ("cluster.type", "did you mean `cluster.kind`?"),
        ("model.chanels", "did you mean `model.channels`?"),
        ("train.num_epochs", "did you mean `train.epochs`?"),
        ("model.lerning_rate", "did you mean `train.learning_rate`?"),
        ("cluster.partiton", "did you mean `cluster.slurm.partition`?"),
        ("cluster.kubernetes.mem", "did you mean `cluster.kubernetes.memory`?"),
    ] {
        let error = build_plan(&format!("{key} = 1")).expect_err(key);
        assert!(error.suggested_fix.starts_with(expected_fix), "{error}");
    }
}

#[test]
fn a_list_for_a_single_valued_key_suggests_a_grid_axis() {
    let get_fix = |sweep_toml| build_plan(sweep_toml).expect_err(sweep_toml).suggested_fix;
    assert!(get_fix("train.l2 = [0.1, 0.2]").ends_with("list them in [grid], as \"train.l2\" = [...]"));
    assert!(get_fix("seed = [0, 1]").ends_with("list them in [grid], as \"seed\" = [...]"));
    assert!(get_fix("variability.trials = [10, 20]").contains("cannot be an axis: [grid] takes `seed`"));
    for sweep_toml in ["train.l2 = -1", "model.dropout = [2, 2]", "grid.train.l2 = [[0.1, 0.2]]"] {
        assert!(!get_fix(sweep_toml).contains("[grid]"), "{sweep_toml}");
    }
}

#[test]
fn equivalent_syntax_produces_the_same_task_ids() {
    let expected = list_task_ids("[train]\nepochs = 2\n[variability]");
    for sweep_toml in [
        "\u{feff}name = 'other'\r\n[train]\r\nepochs = 2.0\r\n[variability]\r\ncontrast = 1\r\ninput_noise = -0.0\r\n",
        "train.epochs = 2\nmodel.dropout = [0.5, 0.5, 0.5, 0.5, 0.5, 0]\nvariability = {test_dropout = 0.5, epochs = [2, 2]}",
        "[grid]\ntrain.epochs = [2]\n'train.l2' = [1e-4, 0.0001]\n[variability]\n[cluster]\nworkers = 3\ndevice = 'AUTO'",
        "[train]\nepochs = 2\n[variability]\n[[variant]]\nname = 'same'",
    ] {
        assert_eq!(list_task_ids(sweep_toml), expected, "{sweep_toml}");
    }
    let list_imported_task_ids =
        |path| list_task_ids(&format!("data.folds = 1\nmodel.weights = '{path}'\n[accuracy]"));
    assert_eq!(list_imported_task_ids("a"), list_imported_task_ids("b"));
}

#[test]
fn overlapping_sweeps_share_exactly_their_common_tasks() {
    let base_task_ids = list_task_ids("train.epochs = 2");
    assert_eq!(list_task_ids("train.epochs = 3").difference(&base_task_ids).count(), 6);
    assert_eq!(
        list_task_ids("train.epochs = 2\ngrid.train.l2 = [1e-3, 1e-4]").difference(&base_task_ids).count(),
        12
    );
    assert_eq!(list_task_ids("grid.train.epochs = [1, 2]"), base_task_ids);
    assert!(
        list_task_ids("train.epochs = 2\ndata.folds = 1").is_subset(&base_task_ids),
        "fold 0 of six is the official split"
    );
    for setting in ["cluster.precision = 'f32'", "cluster.device = 'cpu'", "seed = 1", "data.seed = 1"] {
        assert!(
            list_task_ids(&format!("train.epochs = 2\n{setting}")).is_disjoint(&base_task_ids),
            "{setting}"
        );
    }
}

#[test]
fn task_ids_are_stable() {
    let task_ids =
        list_task_ids("data.folds = 1\ntrain.epochs = 1\n[variability]\n[accuracy]\n[shuffle]\n[saturation]");
    assert_eq!(task_ids.len(), 1 + 1 + 16 + 500 + 1);
    assert_eq!(Digest::hash_value(&task_ids).to_short_hex(), "c22668cb6263");
}

#[test]
fn task_ids_depend_on_the_resolved_augmentation() {
    let (paper, none) = (Augmentation::PAPER, Augmentation::NONE);
    let get_training_config = |sweep_toml: &str, default_augmentation| {
        build_plan_with_default_augmentation(sweep_toml, default_augmentation)
            .unwrap()
            .runs
            .remove(0)
            .training_config
    };
    for (sweep_toml, default_augmentation, expected) in [
        ("", none, none),
        ("train.augment = true", none, paper),
        ("train.augment = { flip = true, rotation = 15, shift = 0.1 }", none, paper),
        ("train.augment = false", paper, none),
        ("[train.augment]\nflip = false\nrotation = -0.0\nshift = 0", paper, none),
        ("train.augment.flip = false", paper, Augmentation { flip: false, ..paper }),
        ("'train.augment.rotation' = 10", none, Augmentation { rotation: 10.0, ..none }),
    ] {
        let config = get_training_config(sweep_toml, default_augmentation);
        assert_eq!(
            (config.augmentation, config.digest),
            (expected, get_training_config("", expected).digest),
            "{sweep_toml}"
        );
    }
    assert_ne!(get_training_config("", none).digest, get_training_config("", paper).digest);
    let imported_sweep_toml = "data.folds = 1\nmodel.weights = 'a'";
    assert_eq!(
        get_training_config(imported_sweep_toml, none),
        get_training_config(imported_sweep_toml, paper)
    );
}

#[test]
fn augmentation_is_a_grid_axis_and_is_inherited_by_a_continuation() {
    let (paper, none) = (Augmentation::PAPER, Augmentation::NONE);
    let list_point_descriptions =
        |plan: &Plan| Vec::from_iter(plan.points.iter().map(|point| plan.describe_point(point)));
    let table_axis =
        "grid.'train.augment' = [true, false, { flip = true, rotation = 15, shift = 0.1 }, { shift = 0.2 }]";
    assert_eq!(
        list_point_descriptions(&build_plan_with_default_augmentation(table_axis, none).unwrap()),
        [
            "train.augment=true",
            "train.augment=false",
            r#"train.augment={"flip":false,"rotation":0.0,"shift":0.2}"#
        ]
    );
    let flip_axis = "train.augment = true\n[grid.train.augment]\nflip = [true, false]";
    assert_eq!(
        list_point_descriptions(&build_plan_with_default_augmentation(flip_axis, none).unwrap()),
        ["train.augment.flip=true", "train.augment.flip=false"]
    );
    let variant_toml = "[[variant]]\nname = 'v'\ntrain.augment.rotation = 5";
    for (sweep_toml, expected) in
        [(table_axis, none), (flip_axis, paper), (variant_toml, none), ("grid.train.augment = [true]", paper)]
    {
        let stored_plan: Plan =
            codec::decode(&codec::encode(&build_plan_with_default_augmentation(sweep_toml, none).unwrap()))
                .unwrap();
        assert_eq!(stored_plan.augmentation, expected, "{sweep_toml}");
        assert_eq!(
            build_plan_with_default_augmentation(
                &stored_plan.format_continuation_toml("0a").unwrap(),
                stored_plan.augmentation
            )
            .unwrap()
            .runs,
            stored_plan.runs
        );
    }
}

#[test]
fn a_variant_overrides_the_base_and_not_the_grid() {
    let sweep_toml = "[grid]\n'train.l2' = [1, 2]\n[shuffle]\n[[variant]]\nname = 'v'\nshuffle = false\naccuracy.folds = 1";
    let plan = build_plan(sweep_toml).unwrap();
    let variant_point = &plan.points[2];
    assert_eq!(
        (variant_point.variant_name.as_deref(), &variant_point.axis_values[0]),
        (Some("v"), &serde_json::json!(1e-4))
    );
    let measurement_counts: Vec<_> = variant_point
        .models
        .iter()
        .map(|model| plan.schedules[model.schedule_index].measurements.len())
        .collect();
    assert_eq!(measurement_counts, [0, 1, 0, 0, 0, 0]);
    assert_eq!(codec::decode::<Plan>(&codec::encode(&plan)).unwrap(), plan);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_value_at_any_key_returns_a_plan_or_an_error_with_a_line_number(
        table in "|grid\\.",
        key in "seed|data\\.folds|model(\\.channels|\\.dropout)?|train\\.(epochs|l2)|shuffle(\\.epochs|\\.trials)?|variant",
        value in r"-?[0-9]{1,22}|0\.[0-9]|nan|true|'é'|\[\]|\[\[\]\]|\[[0-3], [0-3]\]|\[\[[0-3]\]\]|\{\}|\[\{\}\]|1979-05-27",
    ) {
        if let Err(error) = build_plan(&format!("\n{table}{key} = {value}")) {
            prop_assert_eq!(error.line.map(|(number, _)| number), Some(2));
        }
    }
}
