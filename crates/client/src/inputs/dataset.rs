//! Loads the data set that `data.source` names.

use std::path::PathBuf;

use mcctl_data::{CIFAR10, Dataset, Download, SubsetOptions};
use mcctl_spec::SweepFile;
use mcctl_spec::settings::DataSource;

use super::source_sweep::SourceSweep;
use crate::client::Client;
use crate::error::{Error, Result};
use crate::event::Event;

/// Whether to download CIFAR-10 if it is not cached.
#[derive(Clone, Copy, PartialEq)]
pub enum DownloadPolicy {
    Allow,
    Skip,
}

/// Returns the source's name and the data set, or `None` if `download_policy` skipped a required download.
pub fn load_dataset(
    client: &Client,
    sweep_file: &SweepFile,
    source_sweep: Option<&SourceSweep>,
    download_policy: DownloadPolicy,
) -> Result<Option<(String, Dataset)>> {
    let settings = &sweep_file.settings().data;
    let subset_options = SubsetOptions { limit: settings.image_limit, seed: settings.seed };
    match &settings.source {
        DataSource::Gratings => Ok(Some((
            "gratings".into(),
            mcctl_data::generate_grating_dataset().select_subset(subset_options),
        ))),
        DataSource::Cifar10 => {
            let Some(archive_path) = fetch_cifar10(client, download_policy)? else { return Ok(None) };
            Ok(Some(("cifar10".into(), mcctl_data::read_dataset(&archive_path, subset_options)?)))
        }
        DataSource::Sweep(_) => source_sweep.map(|sweep| sweep.load_dataset(subset_options)).transpose(),
        DataSource::Path(path) => {
            let dataset = mcctl_data::read_dataset(&sweep_file.resolve_path(path), subset_options).map_err(
                |error| {
                    let fix = "correct the data, or set `data.source` to \"cifar10\", \"gratings\", or the \
                           path, relative to this file, of class directories, an .npz file, MNIST's IDX \
                           files or CIFAR-10's binary archive";
                    sweep_file.create_error("data.source", format!("`data.source`: {error:#}"), fix)
                },
            )?;
            for message in &dataset.notes {
                client.emit_event(Event::DatasetNote { path: path.clone(), message: message.clone() });
            }
            Ok(Some((path.display().to_string(), dataset)))
        }
    }
}

/// Returns the path of the cached archive, after downloading it if `download_policy` allows.
fn fetch_cifar10(client: &Client, download_policy: DownloadPolicy) -> Result<Option<PathBuf>> {
    let mirror_url = std::env::var("MCCTL_CIFAR10_URL").ok();
    let download = Download { url: mirror_url.as_deref().unwrap_or(CIFAR10.url), ..CIFAR10 };
    let downloads_directory = client.store().get_downloads_directory();
    let cached_path = download.find_cached_file(&downloads_directory);
    if cached_path.is_some() || download_policy == DownloadPolicy::Skip {
        return Ok(cached_path);
    }
    client.store().create_directories()?;
    client.emit_event(Event::DownloadStarted {
        name: "CIFAR-10",
        url: download.url.into(),
        total_bytes: download.size_bytes,
    });
    let result = download.fetch_file(&downloads_directory, |downloaded_bytes| {
        client.emit_event(Event::DownloadProgress { downloaded_bytes })
    });
    client.emit_event(Event::DownloadEnded);
    result.map(Some).map_err(|cause| Error::Download { file_name: download.file_name.into(), cause })
}
