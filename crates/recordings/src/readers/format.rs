//! Detects a file's format from its content, and identifies unsupported formats.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use flate2::read::GzDecoder;
use mcctl_formats::numpy;

use super::hdf5;
use super::matlab::v5;

const PREFIX_BYTES: u64 = 1 << 13;
const FEATHER_DESCRIPTION: &str =
    "Feather (Arrow IPC); convert it with `pd.read_feather(FILE).to_parquet(\"counts.parquet\")`";
const EXCEL_DESCRIPTION: &str = "an Excel or OpenDocument spreadsheet; save the sheet as \"CSV UTF-8\"";
const R_DATA_DESCRIPTION: &str = "R data (RDS or RData); load it in R, and save the table with `write.csv`";
const PICKLE_DESCRIPTION: &str = "a Python pickle, which is unsafe to load; load it in Python, and save it \
    with `np.savez` or `DataFrame.to_parquet`";
const ACQUISITION_DESCRIPTION: &str = "raw data from an acquisition system (Plexon, NeuroExplorer, \
    Blackrock or Axon); convert it to NWB with NeuroConv";

/// The signatures of unsupported formats, each with the format's name and conversion instructions.
const UNSUPPORTED_SIGNATURES: [(&[&[u8]], &str); 11] = [
    (
        &[b"CDF\x01", b"CDF\x02", b"CDF\x05"],
        "netCDF 3; convert it to netCDF 4 with `nccopy -k nc4 FILE new.nc` or \
         `xr.open_dataset(FILE).to_netcdf(\"new.nc\", engine=\"h5netcdf\")`",
    ),
    (&[b"ARROW1", b"FEA1"], FEATHER_DESCRIPTION),
    (&[b"\xff\xff\xff\xff"], "an Arrow IPC stream; save the table as Parquet"),
    (&[b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"], PICKLE_DESCRIPTION),
    (&[b"\xd0\xcf\x11\xe0"], EXCEL_DESCRIPTION),
    (&[b"X\n\0\0", b"RDX2\n", b"RDX3\n"], R_DATA_DESCRIPTION),
    (&[b"SQLite format 3"], "an SQLite database; export the table as CSV"),
    (&[b"<stata_dta>", b"$FL2"], "Stata or SPSS data; export the table as CSV"),
    (&[b"PLEX", b"NEX1", b"NEX5", b"NEURALEV", b"BREVENTS", b"ABF2"], ACQUISITION_DESCRIPTION),
    (&[b"II*\0", b"MM\0*"], "a TIFF image; extract each neuron's responses first, as with Suite2p"),
    (
        &[b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"],
        "compressed; decompress it with gunzip, bunzip2, unxz or unzstd",
    ),
];
/// Entry paths that identify the format of a zip archive.
const UNSUPPORTED_ZIP_ENTRIES: [(&str, &str); 4] = [
    ("[Content_Types].xml", EXCEL_DESCRIPTION),
    ("xl/w", EXCEL_DESCRIPTION),
    ("opendocument", EXCEL_DESCRIPTION),
    (
        "/data.pkl",
        "a PyTorch pickle, which is unsafe to load; save the tensor with `np.save(FILE, tensor.numpy())`",
    ),
];

/// A supported file format.
pub enum Format {
    Numpy,
    Hdf5 { is_matlab: bool },
    Mat5,
    Parquet,
    Text,
}

impl Format {
    /// Detects the format of `path`. The error for an unsupported format includes conversion instructions.
    pub fn detect(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        ensure!(
            extension != "zarr",
            "the format is Zarr; convert it with `xr.open_zarr(PATH).to_netcdf(\"new.nc\", \
             engine=\"h5netcdf\")`"
        );
        ensure!(!path.is_dir(), "the path is a directory; specify a file in it");
        let mut prefix = Vec::new();
        File::open(path)?.take(PREFIX_BYTES).read_to_end(&mut prefix)?;
        if hdf5::is_hdf5(&prefix) {
            return Ok(Self::Hdf5 { is_matlab: prefix.starts_with(b"MATLAB") });
        }
        if let Some(description) = describe_unsupported_format(&prefix, &extension) {
            bail!("the file is {description}");
        }
        let is_utf16 = matches!(prefix[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]);
        Ok(match extension.as_str() {
            _ if numpy::has_numpy_signature(&prefix) => Self::Numpy,
            _ if v5::is_mat5(&prefix) => Self::Mat5,
            _ if prefix.starts_with(b"PAR1") && extension != "csv" => Self::Parquet,
            "mat" => bail!(
                "the file is truncated, or not a MATLAB file of version 5 to 7.3; save it again with `save \
                 -v7`"
            ),
            "npy" | "npz" | "h5" | "hdf5" | "nwb" | "nc" | "parquet" => bail!(
                "the file has no .{extension} signature: it is truncated or corrupt; copy or save it again"
            ),
            "csv" | "tsv" | "txt" => Self::Text,
            _ if prefix.contains(&0) && !is_utf16 => bail!(
                "the file is in an unknown binary format; save it as .npy, .npz, .mat, HDF5, NWB, Parquet \
                 or CSV"
            ),
            _ => Self::Text,
        })
    }
}

/// Returns the name of the format and conversion instructions, if it is a known unsupported format.
fn describe_unsupported_format(prefix: &[u8], extension: &str) -> Option<&'static str> {
    let match_signature = |bytes: &[u8]| {
        let matches_any_signature =
            |signatures: &[&[u8]]| signatures.iter().any(|signature| bytes.starts_with(signature));
        UNSUPPORTED_SIGNATURES
            .iter()
            .find(|(signatures, _)| matches_any_signature(signatures))
            .map(|&(_, description)| description)
    };
    if prefix.starts_with(b"PK\x03\x04") {
        let prefix_text = String::from_utf8_lossy(prefix);
        let entry = UNSUPPORTED_ZIP_ENTRIES
            .iter()
            .find(|(entry, _)| prefix_text.contains(entry) && !prefix_text.contains(".npy"));
        return entry.map(|&(_, description)| description);
    }
    // R compresses its files with gzip by default.
    let mut decompressed_prefix = [0; 8];
    let inner_description = GzDecoder::new(prefix)
        .read_exact(&mut decompressed_prefix)
        .ok()
        .and_then(|()| match_signature(&decompressed_prefix));
    match extension {
        _ if inner_description == Some(R_DATA_DESCRIPTION) => inner_description,
        "rds" | "rda" | "rdata" => Some(R_DATA_DESCRIPTION),
        "pkl" | "pickle" | "joblib" => Some(PICKLE_DESCRIPTION),
        "json" | "jsonl" => Some("JSON; convert it with `pd.read_json(FILE).to_parquet(\"counts.parquet\")`"),
        "safetensors" => Some("safetensors; save the tensor with `np.save`"),
        _ => match_signature(prefix),
    }
}
