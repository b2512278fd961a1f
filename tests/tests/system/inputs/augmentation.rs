//! `train.augment`, and its default for each kind of data.

use mcctl_spec::random::RngKey;
use mcctl_system_tests::{TINY_SWEEP, TestContext};
use serde_json::json;

use super::write_image;

#[test]
fn mirror_image_classes_are_learned_by_default_and_continuation_inherits_augment() {
    let context = TestContext::default();
    for (class, slope) in [("45", 1.0), ("135", -1.0)] {
        for index in 0..100 {
            let key = RngKey(2).fold_in(index);
            write_image(&context, &format!("data/{class}/{index}.pgm"), 8, |row, column| {
                let wave = (1.2 * (column as f64 + slope * row as f64) + 6.3 * key.uniform(0)).cos();
                (127.0 + 100.0 * wave + 20.0 * key.fold_in(row).uniform_signed(column as u64)) as u8
            });
        }
    }
    let common_toml = "model.channels = [[8], [8]]\ncluster.kind = 'local'\n\
                   train = { epochs = 6, batch_size = 10, learning_rate = 0.02 }\ndata.folds = 2";
    let train_and_get_accuracy = |extra_toml: &str| {
        context.run_sweep(&format!("data.source = 'data'\n{common_toml}\n{extra_toml}"));
        let accuracy: f64 = context.read_table("training").pop().unwrap()["test_accuracy"].parse().unwrap();
        // A sweep file without `train.augment` inherits the stored sweep's value.
        context.write_file("next.toml", format!("data.source = 'sweep:sweep'\n{common_toml}"));
        assert_eq!(context.run_json("plan next.toml")["tasks_done"], 12);
        accuracy
    };
    let (default_accuracy, flipped_accuracy) =
        (train_and_get_accuracy(""), train_and_get_accuracy("grid.train.augment = [true]"));
    assert!(default_accuracy > 0.95 && flipped_accuracy < 0.75, "{default_accuracy} and {flipped_accuracy}");
}

#[test]
fn the_built_in_data_sets_default_to_the_papers_augmentation() {
    let context = TestContext::default();
    for sweep_toml in [TINY_SWEEP, "cluster.kind = 'local'\ndata.limit = 500"] {
        context.write_file("sweep.toml", sweep_toml);
        assert_eq!(
            context.run_json("plan sweep.toml")["augment"],
            json!([{ "flip": true, "rotation": 15.0, "shift": 0.1 }])
        );
    }
    assert!(
        context
            .run_ok("plan sweep.toml")
            .contains("rotations within 15°, shifts within 10%, horizontal flips")
    );
}
