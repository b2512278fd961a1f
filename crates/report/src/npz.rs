//! Writes `arrays/*.npz`: the per-neuron and per-pair data of the scatter plots, histograms and heatmaps.

use std::io::{BufWriter, Cursor, Seek, Write};
use std::path::Path;

use anyhow::Result;
use mcctl_stats::{CorrelationKind, LayerSums};
use ndarray::Array2;
use npyz::WriterBuilder;
use zip::write::FileOptions;
use zip::{CompressionMethod, DateTime, ZipWriter};

use crate::file::ReportFile;
use crate::groups::ModelGroup;

const CORRELATION_KINDS_BY_ARRAY_NAME: [(&str, CorrelationKind); 4] = [
    ("noise_corr", CorrelationKind::Noise),
    ("spontaneous_corr", CorrelationKind::Spontaneous),
    ("pooled_corr", CorrelationKind::Pooled),
    ("signal_corr", CorrelationKind::Signal),
];
const BUFFER_BYTES: usize = 1 << 16;

struct NpzWriter<W: Write + Seek>(ZipWriter<W>);

/// Builds the archive of `group`'s first replicate. Returns `None` if the group has no variability measurement.
pub fn build_group_archive(group: &ModelGroup, path: String) -> Result<Option<ReportFile>> {
    let statistics = group.load_array_statistics();
    let Some(((seed, fold), layers)) = &statistics.first_replicate else { return Ok(None) };
    let mut archive = NpzWriter(ZipWriter::new(Cursor::new(Vec::new())));
    for (name, value) in [("seed", *seed), ("fold", *fold as u64), ("epoch", statistics.epoch.into())] {
        archive.add_array(name, &[], [value])?;
    }
    for layer in layers {
        archive.add_population(&format!("layer{}_", layer.sums.layer), &layer.sums)?;
    }
    Ok(Some(ReportFile { path, bytes: archive.0.finish()?.into_inner() }))
}

/// Streams a recording's arrays to `path`, because those of 10,000 neurons require 800 MB.
pub fn write_population(sums: &LayerSums, path: &Path) -> Result<()> {
    let mut archive = NpzWriter(ZipWriter::new(std::fs::File::create(path)?));
    archive.add_population("", sums)?;
    archive.0.finish()?;
    Ok(())
}

impl<W: Write + Seek> NpzWriter<W> {
    fn add_population(&mut self, prefix: &str, sums: &LayerSums) -> Result<()> {
        let LayerSums { population, modes, factor_neuron_indices, .. } = sums;
        let mut add_matrix = |name: &str, matrix: Option<Array2<f64>>| {
            matrix.iter().try_for_each(|matrix| {
                self.add_array(
                    &format!("{prefix}{name}"),
                    matrix.shape(),
                    matrix.iter().map(|&value| value as f32),
                )
            })
        };
        add_matrix("mean", Some(population.to_mean_matrix()))?;
        add_matrix("variance", Some(population.to_variance_matrix()))?;
        add_matrix("measured_cov", modes.compute_measured_covariance())?;
        add_matrix("top_mode_cov", modes.compute_top_mode_covariance())?;
        for (name, kind) in CORRELATION_KINDS_BY_ARRAY_NAME {
            let values =
                population.iter_correlation_blocks(kind).flatten().map(|correlation| correlation as f32);
            self.add_array(&format!("{prefix}{name}"), &[population.count_pairs()], values)?;
        }
        self.add_array(
            &format!("{prefix}factor_neurons"),
            &[factor_neuron_indices.len()],
            factor_neuron_indices.iter().map(|&neuron_index| neuron_index as u64),
        )
    }

    fn add_array<T: npyz::AutoSerialize>(
        &mut self,
        name: &str,
        shape: &[usize],
        values: impl IntoIterator<Item = T>,
    ) -> Result<()> {
        // A fixed timestamp keeps the output deterministic.
        let options = FileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .last_modified_time(DateTime::default());
        self.0.start_file(format!("{name}.npy"), options)?;
        let shape = Vec::from_iter(shape.iter().map(|&length| length as u64));
        let mut buffer = BufWriter::with_capacity(BUFFER_BYTES, &mut self.0);
        let mut array_writer =
            npyz::WriteOptions::new().default_dtype().shape(&shape).writer(&mut buffer).begin_nd()?;
        array_writer.extend(values)?;
        array_writer.finish()?;
        Ok(buffer.flush()?)
    }
}
