//! Dataset splits that leak test images into training, or that have a class with no training images.

use mcctl_system_tests::TestContext;
use serde_json::json;

use super::write_noise_image;

fn write_sweep_file(context: &TestContext, data_keys: &str) {
    let other_keys = "model.channels = [[2], [2]]\ntrain.epochs = 1\ncluster.kind = 'local'";
    context.write_file("sweep.toml", format!("data = {{ source = 'data', {data_keys} }}\n{other_keys}"));
}

#[test]
fn duplicates_above_5_percent_are_rejected_and_fewer_are_counted() {
    let context = TestContext::default();
    for index in 0..40 {
        write_noise_image(&context, &format!("data/train/{}/{index}.pgm", index % 2), 4, index);
        // Three test images duplicate training images, one of them from the other class.
        let seed = if index < 3 { index / 2 * 3 } else { 100 + index };
        write_noise_image(&context, &format!("data/test/{}/{index}.pgm", index % 2), 4, seed);
    }
    write_sweep_file(&context, "folds = 1");
    let error_message = context.run_failing(2, "submit sweep.toml");
    assert!(
        error_message.contains("3 of the 40 test images of fold 0 are identical to training images"),
        "{error_message}"
    );

    write_noise_image(&context, "data/test/0/0.pgm", 4, 100);
    context.run_ok("run sweep.toml --out report");
    assert_eq!(context.read_summary()["data"]["duplicate_test_images"], json!([2]));
}

#[test]
fn duplicates_across_seeded_folds_are_rejected() {
    let context = TestContext::default();
    (0..60).for_each(|index| {
        write_noise_image(&context, &format!("data/{}/{index}.pgm", index % 2), 4, index % 30)
    });
    write_sweep_file(&context, "folds = 3");
    assert!(context.run_failing(2, "plan sweep.toml").contains("remove the duplicate images"));
    (30..60).for_each(|index| {
        std::fs::remove_file(context.resolve_path(&format!("data/{}/{index}.pgm", index % 2))).unwrap()
    });
    assert_eq!(context.run_json("plan sweep.toml")["images"], 30);
}

#[test]
fn test_class_without_training_images_is_rejected() {
    let context = TestContext::default();
    for index in 0..1200 {
        let split = if index < 1000 { "train" } else { "test" };
        write_noise_image(&context, &format!("data/{split}/{}/{index}.pgm", index % 100), 4, index);
    }
    for fold_count in [1, 2, 6] {
        write_sweep_file(&context, &format!("folds = {fold_count}, limit = 100"));
        let error_message = context.run_failing(2, "plan sweep.toml");
        assert!(
            error_message.contains("no training images") && error_message.contains("`data.limit` to 1000"),
            "{error_message}"
        );
        write_sweep_file(&context, &format!("folds = {fold_count}, limit = 1000"));
        assert_eq!(context.run_json("plan sweep.toml")["images"], 1000);
    }
    write_noise_image(&context, "data/train/rare/0.pgm", 4, 5000);
    write_sweep_file(&context, "folds = 2");
    let error_message = context.run_failing(2, "plan sweep.toml");
    assert!(
        error_message.contains("1 of the 101 classes") && error_message.contains("\"rare\""),
        "{error_message}"
    );
}
