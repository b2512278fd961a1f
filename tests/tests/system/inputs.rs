//! Valid and invalid input files.

mod augmentation;
mod memory;
mod pairing;
mod splits;

use std::io::{Read, Write};
use std::net::TcpListener;

use mcctl_spec::random::RngKey;
use mcctl_system_tests::{TINY_SWEEP, TestContext};

/// Writes a square grayscale image.
fn write_image(
    context: &TestContext,
    relative_path: &str,
    image_size: usize,
    get_pixel: impl Fn(usize, usize) -> u8,
) {
    let pixels = (0..image_size * image_size).map(|index| get_pixel(index / image_size, index % image_size));
    context.write_file(
        relative_path,
        Vec::from_iter(format!("P5 {image_size} {image_size} 255\n").bytes().chain(pixels)),
    );
}

/// Writes random pixels, which are equal for equal seeds.
fn write_noise_image(context: &TestContext, relative_path: &str, image_size: usize, seed: usize) {
    write_image(context, relative_path, image_size, |row, column| {
        RngKey(1).fold_in(seed).fold_in(row).random_u64(column as u64) as u8
    });
}

#[test]
fn invalid_sweep_file_exits_2_with_line_and_fix_before_any_work() {
    let context = TestContext::default();
    let mut messages = String::new();
    for sweep_toml in [
        "[train]\nepocs = 3",
        "folds = 3",
        "[model]\ndropout = nan",
        "[grid]\n'train.l2' = []",
        "[train]\nepochs = 3\n[variability]\nepochs = [0, 5]",
        "data.source = 'gratings'\n[model]\nchannels = [[1], [1], [1], [1], [1], [1]]",
        &format!("[grid]\nseed = {0:?}\n'train.epochs' = {0:?}", Vec::from_iter(0..200)),
        "data.source = 'cifra10'",
        "data = { source = 'gratings', folds = 1 }\nmodel.weights = 'sweep.toml'",
        "data.source = 'gratings'\nvariability.stimuli = 'pictures'",
        "[cluster.slurm]\ntime = '4:00'",
        "[cluster.slurm]\nmemory = 16",
        "[cluster.slurm]\npartiton = 'gpu'",
        "saturation.trials = 10000\ndata.source = 'gratings'",
    ] {
        context.write_file("sweep.toml", format!("{sweep_toml}\n[cluster]\nkind = 'local'"));
        let error_message = context.run_failing(2, "plan sweep.toml");
        assert_eq!(context.run_failing(2, "run sweep.toml --out report"), error_message);
        messages += &error_message;
    }
    insta::assert_snapshot!(messages);
    assert!(!context.resolve_path("home").exists() && !context.resolve_path("report").exists());
}

#[test]
fn unsupported_backend_or_precision_is_rejected() {
    let context = TestContext::default().with_env("MCCTL_MAX_ISA", "avx2");
    for (cluster_toml, expected_message) in [
        ("cluster.backend = 'native'\ncluster.device = 'cuda'", "runs on CPUs"),
        ("cluster.backend = 'tch'\ncluster.precision = 'i16'", "needs the native back end"),
        ("cluster.backend = 'native'\ncluster.precision = 'bf16'", "requires AMX"),
    ] {
        context.write_file("sweep.toml", format!("{TINY_SWEEP}{cluster_toml}"));
        let error_message = context.run_failing(2, "submit sweep.toml");
        assert!(error_message.contains(expected_message), "{error_message}");
    }
    for (precision, expected) in [("auto", ["native", "i16"]), ("bf16", ["tch", "bf16"])] {
        context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1\ncluster.precision = '{precision}'"));
        let device = &context.read_summary()["devices"][0];
        assert_eq!([&device["backend"], &device["precision"]], expected);
    }
}

#[test]
fn cuda_without_gpu_reports_the_cause() {
    let context = TestContext::default().with_env("CUDA_VISIBLE_DEVICES", "");
    context.write_file("sweep.toml", format!("{TINY_SWEEP}cluster.device = 'cuda'"));
    let error_message = context.run_failing(2, "submit sweep.toml");
    assert!(
        error_message.contains("line 5")
            && error_message.contains("no GPU can be used")
            && error_message.contains("NVIDIA driver"),
        "{error_message}"
    );
}

#[test]
fn download_with_wrong_checksum_is_rejected_and_not_cached() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mirror_url = format!("http://{}/cifar.tar.gz", listener.local_addr().unwrap());
    let context =
        TestContext::default().with_env("MCCTL_CIFAR10_URL", mirror_url).with_env("NO_PROXY", "127.0.0.1");
    let server_thread = std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        assert!(client.read(&mut [0; 4096]).unwrap() > 0);
        client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nportal").unwrap();
    });
    context.write_file("sweep.toml", "cluster.kind = 'local'");
    assert_eq!(context.run_json("plan sweep.toml")["tasks"], 600);
    assert!(context.run_failing(1, "submit sweep.toml").contains("SHA-256"));
    server_thread.join().unwrap();
    assert_eq!(std::fs::read_dir(context.resolve_path("home/downloads")).unwrap().count(), 0);
}

#[test]
fn submitted_sweep_does_not_need_its_input_files() {
    let context = TestContext::default();
    for (directory, brightness) in
        [("train/dark", 20), ("train/light", 220), ("test/dark", 40), ("test/light", 200), ("stimuli", 99)]
    {
        std::fs::create_dir_all(context.resolve_path(&format!("study/data/{directory}"))).unwrap();
        for index in 0..12 {
            let input_image =
                image::GrayImage::from_fn(10, 6, |x, y| [brightness + (x * y + index) as u8 % 20].into());
            input_image.save(context.resolve_path(&format!("study/data/{directory}/{index}.png"))).unwrap();
        }
    }
    let sweep_toml = "data = { source = 'data', folds = 1 }\nmodel.channels = [[4, 4]]\ncluster.kind = 'local'
        train = { epochs = 30, batch_size = 4, learning_rate = 0.01 }\nvariability = { stimuli = 'data/stimuli', trials = 10 }";
    context.write_file("study/own.toml", sweep_toml);
    let (path_16_bit, validation_directory) =
        (context.resolve_path("study/data/stimuli/deep.png"), context.resolve_path("study/data/val"));
    let write_16_bit_image =
        |value: u16| image::ImageBuffer::from_pixel(10, 6, image::Luma([value])).save(&path_16_bit).unwrap();
    write_16_bit_image(119);
    assert!(context.run_failing(2, "submit study/own.toml").contains("deep.png has 16 bits"));
    write_16_bit_image(119 * 257);
    context.write_file("study/data/val/dark/0.png", "");
    assert!(context.run_failing(2, "submit study/own.toml").contains("val/dark/0.png"));
    std::fs::remove_dir_all(validation_directory).unwrap();
    context.run_ok("submit study/own.toml");
    std::fs::remove_dir_all(context.resolve_path("study")).unwrap();
    context.wait_for_tables("own");
    assert_eq!(context.read_table("variability")[0]["images"], "13");
    assert_eq!(context.read_table("training")[29]["test_accuracy"], "1.0");
}
