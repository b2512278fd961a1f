//! The commands that monitor, control and export sweeps.

use mcctl_system_tests::{TINY_SWEEP, TestContext, get_binary_path, wait_until};
use serde_json::json;

const LONG_RUNNING_KEYS: &str = "name = 'long'\ntrain.epochs = 100000";

#[test]
fn commands_on_empty_home_start_no_process() {
    let context = TestContext::default();
    assert_eq!([context.run_json("status"), context.run_json("workers")], [json!([]), json!([])]);
    assert_eq!([context.run_ok("logs"), context.run_ok("shutdown")], ["", ""]);
    for command in ["status", "wait", "cancel", "retry", "logs", "report", "export --out x"] {
        assert!(context.run_failing(2, &format!("{command} nonexistent")).contains("the home has no sweeps"));
    }
    assert!(context.run_ok("completions bash").contains("submit"));
    assert!(!context.resolve_path("home").exists());
}

#[test]
fn control_characters_in_paths_logs_and_arguments_are_escaped() {
    let context = TestContext::default();
    context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1"));
    context.write_file("home/logs/local-9.log", "\u{1b}]0;title\u{7}\u{9b}2J\n");
    for arguments in
        ["logs", "status \u{1b}[2J", "--\u{1b}[2J\u{7}", "unpack \u{1b}[2J", "export sweep --out \u{1b}[2J"]
    {
        let output = context.run(arguments);
        let combined_output = output.stdout + &output.stderr;
        assert!(
            !combined_output.is_empty() && !combined_output.contains(['\u{1b}', '\u{7}', '\u{9b}']),
            "{combined_output:?}"
        );
    }
}

#[test]
fn init_never_overwrites_and_plan_accepts_every_preset() {
    let context = TestContext::default();
    for preset in ["demo", "quick", "paper", "supplement"] {
        context.run_ok(&format!("init {preset}.toml --preset {preset}"));
        let plan = context.run_json(&format!("plan {preset}.toml"));
        assert!(plan["name"] == preset && plan["tasks"].as_u64() > Some(0));
    }
    assert!(context.run_failing(2, "init demo.toml --preset paper").contains("exists already"));
    assert!(context.read_file("demo.toml").contains("gratings"));
}

#[test]
fn sweep_can_be_monitored_cancelled_reported_and_resumed() {
    let context = TestContext::default();
    let sweep_id = context.submit_sweep(&format!("{TINY_SWEEP}{LONG_RUNNING_KEYS}"));
    let status = context.wait_for_tasks("long", 4);
    assert_eq!((&status["id"], &status["state"]), (&json!(sweep_id), &json!("running")));
    wait_until("an ETA", || context.run_json("status long")["eta_seconds"].as_f64());
    wait_until("a task in the table", || context.run_ok("workers").contains("long: fold").then_some(()));
    assert!(
        context.run_ok("status").contains(&sweep_id)
            && context.run_ok("logs long").contains("epoch 1 training")
    );

    context.run_ok("cancel long");
    assert!(context.run_failing(1, "wait long").contains("was cancelled"));
    let completed_task_count = context.run_json("status long")["tasks_done"].as_u64().unwrap();
    context.run_ok("shutdown");
    assert!(context.run_ok("report long --out report").contains("2 of 2 models are incomplete"));
    assert_eq!(
        (context.read_table("training").len() as u64, &context.read_summary()["state"]),
        (completed_task_count, &json!("cancelled"))
    );
    wait_until("every process to exit", || {
        ["mcctl", "mcctl-worker", "nats-server"]
            .iter()
            .all(|binary_name| context.list_processes(binary_name).is_empty())
            .then_some(())
    });

    context.run_ok("retry long");
    assert_eq!(
        context.wait_for_tasks(&sweep_id, completed_task_count + 1)["tasks_reused"],
        completed_task_count
    );
}

#[test]
fn after_shutdown_report_starts_no_process_and_status_resumes() {
    let context = TestContext::default();
    context.submit_sweep(&format!("{TINY_SWEEP}{LONG_RUNNING_KEYS}"));
    context.wait_for_tasks("long", 2);
    context.run_ok("shutdown");
    let summary = context.run_json("report long --out report");
    assert_eq!((&summary["state"], &summary["complete"]), (&json!("unfinished"), &json!(false)));
    assert!(context.list_processes("mcctl-worker").is_empty());
    context.wait_for_tasks("long", summary["tasks_done"].as_u64().unwrap() + 1);
}

#[test]
fn idle_processes_exit() {
    let context = TestContext::default();
    context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1"));
    for binary_name in ["mcctl-worker", "mcctl", "nats-server"] {
        wait_until(binary_name, || context.list_processes(binary_name).is_empty().then_some(()));
    }
    assert_eq!(context.run_json("status sweep")["state"], "finished");
}

#[test]
fn report_replaces_only_files_that_it_wrote() {
    let context = TestContext::default();
    context.write_file("report/notes.txt", "user data");
    context.write_file("site/index.html", "user data");
    context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1\nshuffle = {{ images = 2, trials = 2 }}"));
    context.run_sweep(&format!("{TINY_SWEEP}train.epochs = 1"));
    assert!(context.read_table("shuffle").is_empty());
    assert!(context.run_failing(2, "report sweep --out site").contains("not from a report"));
    assert!(
        context.run_failing(2, "run sweep.toml --out report/notes.txt").contains("cannot write the report")
    );
    assert_eq!(
        [context.read_file("report/notes.txt"), context.read_file("site/index.html")],
        ["user data", "user data"]
    );
}

#[test]
fn exported_weights_and_trials_reproduce_the_measurements() {
    let context = TestContext::default();
    let (base_sweep_toml, analysis_toml) = (
        TINY_SWEEP.replace("folds = 2", "folds = 1"),
        "variability = { stimuli = 3, trials = 40, contrast = [1, 0.5] }",
    );
    context.run_sweep(&format!(
        "{base_sweep_toml}{analysis_toml}\nname = 'trained'\ntrain.epochs = 2\ngrid.train.l2 = [0, 1e-3]"
    ));
    let mut expected_row = context.read_table("variability").pop().unwrap();
    assert!(context.run_failing(2, "export trained --out out").contains("train.l2=0.001"));
    assert!(
        context.run_failing(2, "export trained --out out --model train.l2=0 --epoch 1").contains("kept only")
    );
    context.run_ok("export trained --out out --model train.l2=1e-3 --trials --contrast 0.5");

    let responses_file =
        npyz::NpyFile::new(std::fs::File::open(context.resolve_path("out/layer_3.npy")).unwrap()).unwrap();
    assert_eq!(responses_file.shape(), [3, 40, 16]);
    let responses = ndarray::Array3::from_shape_vec((3, 40, 16), responses_file.into_vec::<f32>().unwrap())
        .unwrap()
        .mapv(f64::from);
    let fano_factors =
        responses.var_axis(ndarray::Axis(1), 1.0) / responses.mean_axis(ndarray::Axis(1)).unwrap();
    let log_fanos =
        ndarray::Array1::from_iter(fano_factors.into_iter().filter(|&value| value > 0.0).map(f64::ln));
    assert!(
        (log_fanos.mean().unwrap().exp() / expected_row["fano"].parse::<f64>().unwrap() - 1.0).abs() < 1e-9
    );

    let stimuli_file =
        npyz::NpyFile::new(std::fs::File::open(context.resolve_path("out/stimuli.npy")).unwrap()).unwrap();
    assert!(stimuli_file.shape() == [3, 32, 32, 3] && context.resolve_path("out/labels.npy").exists());
    context.run_ok("export trained --out out --model train.l2=1e-3");
    assert_eq!(
        std::fs::read_dir(context.resolve_path("out")).unwrap().count(),
        2,
        "the previously exported trials must be removed"
    );

    context
        .run_sweep(&format!("{base_sweep_toml}{analysis_toml}\nmodel.weights = 'out/weights.safetensors'"));
    expected_row.remove("train.l2");
    expected_row.insert("epoch".into(), "0".into());
    assert_eq!(context.read_table("variability").pop().unwrap(), expected_row);
}

#[test]
fn only_the_worker_links_libtorch_and_cuda() {
    let list_linked_libraries = |binary_name| {
        let output = std::process::Command::new("ldd")
            .arg(get_binary_path(binary_name))
            .env_remove("LD_LIBRARY_PATH")
            .output()
            .unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let (cli_libraries, worker_libraries) =
        (list_linked_libraries("mcctl"), list_linked_libraries("mcctl-worker"));
    assert!(
        cli_libraries.contains("libc.so")
            && !cli_libraries.contains("torch")
            && !cli_libraries.contains("blas"),
        "{cli_libraries}"
    );
    assert!(
        worker_libraries.contains("libtorch_cuda.so") && !worker_libraries.contains("not found"),
        "{worker_libraries}"
    );
}
