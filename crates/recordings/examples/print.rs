//! Prints a parsed recording: `cargo run -p mcctl-recordings --example print -- FILE [FLAGS]`.

use std::path::PathBuf;

use clap::Parser;
use mcctl_recordings::{Options, read_recording};

#[derive(Parser)]
struct Args {
    file: PathBuf,
    /// Print each stimulus's shape and sum instead of its values
    #[arg(long)]
    brief: bool,
    #[command(flatten)]
    options: Options,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let recording = read_recording(&args.file, &args.options)?;
    eprintln!("{}", recording.notes.join("\n"));
    println!("neurons: {:?}\npositions: {:?}", recording.neuron_names, recording.positions);
    for stimulus in &recording.stimuli {
        println!("{}: {:?}, sum {}", stimulus.label, stimulus.responses.dim(), stimulus.responses.sum());
        for (trial_time, trial_responses) in
            stimulus.trial_times.iter().zip(stimulus.responses.outer_iter()).filter(|_| !args.brief)
        {
            println!("  {trial_time}: {:?}", trial_responses.to_vec());
        }
    }
    Ok(())
}
