//! Reads NumPy `.npy` and `.npz` files. `npyz` parses the headers, and values are decoded in blocks.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use ndarray::{ArrayD, IxDyn, ShapeBuilder};
use npyz::{DType, Endianness, NpyFile, NpyHeader, Order, TypeChar};
use rayon::prelude::*;
use zip::ZipArchive;

use crate::element::{ElementKind, ElementType, count_elements, try_with_capacity};
use crate::{CORRUPT_FILE_MESSAGE, MAX_DEFLATE_RATIO};

/// The maximum size of the raw data that is buffered for parallel decoding.
const MAX_BATCH_BYTES: usize = 8 << 20;
const NPY_SIGNATURE: &[u8] = b"\x93NUMPY";
const MAX_HEADER_BYTES: u64 = 1 << 16;
/// The number of values decoded per block, chosen so that a block fits in the CPU cache.
const BLOCK_LENGTH: usize = 1 << 15;

/// Returns whether `prefix`, the first bytes of a file, has the signature of `.npy` or of a zip archive (`.npz`).
pub fn has_numpy_signature(prefix: &[u8]) -> bool {
    prefix.starts_with(NPY_SIGNATURE)
        || prefix.starts_with(b"PK\x03\x04")
        || prefix.starts_with(b"PK\x05\x06")
}

/// Formats an array's `name` for a message. The unnamed array of a `.npy` file is "the array".
pub fn format_array_name(name: &str) -> String {
    if name.is_empty() { "the array".into() } else { format!("`{name}`") }
}

/// The parsed header of one array. The file has been checked to be large enough for its shape.
#[derive(Clone)]
pub struct ArrayInfo {
    /// The array's key in a `.npz` file. Empty in a `.npy` file.
    pub name: String,
    pub shape: Vec<usize>,
    pub element_type: ElementType,
    /// Whether the data is stored in column-major order.
    pub is_fortran_order: bool,
    header: NpyHeader,
    entry_index: usize,
    data_offset: u64,
}

impl ArrayInfo {
    fn new(name: &str, entry_index: usize, reader: impl Read, entry_bytes: u64) -> Result<Self> {
        let mut prefix = Vec::new();
        reader.take(MAX_HEADER_BYTES).read_to_end(&mut prefix)?;
        // npyz allocates the header length that a version 2 file declares, without a limit.
        let is_header_too_long =
            prefix.get(6).is_some_and(|&version| version > 1) && prefix.get(10..12) != Some(&[0, 0]);
        ensure!(!is_header_too_long, CORRUPT_FILE_MESSAGE);
        let mut remaining_bytes = &prefix[..];
        // npyz also computes the element count without an overflow check, which panics in a debug build.
        let header = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            NpyHeader::from_reader(&mut remaining_bytes)
        }));
        let header = header.ok().and_then(Result::ok).context(CORRUPT_FILE_MESSAGE)?;
        let data_offset = (prefix.len() - remaining_bytes.len()) as u64;
        let shape = header.shape().iter().map(|&length| length as usize).collect_vec();
        let element_type = convert_dtype(&header.dtype());
        let required_bytes =
            count_elements(&shape).and_then(|count| count.checked_mul(element_type.byte_count.max(1)));
        let available_bytes = entry_bytes.saturating_sub(data_offset);
        ensure!(
            element_type.kind == ElementKind::Other
                || required_bytes.is_some_and(|required_bytes| required_bytes as u64 <= available_bytes),
            "the header declares {} values, but only {available_bytes} bytes follow it: \
             {CORRUPT_FILE_MESSAGE}",
            shape.iter().join(" x ")
        );
        let is_fortran_order = header.order() == Order::Fortran;
        Ok(Self {
            name: name.to_owned(),
            shape,
            element_type,
            is_fortran_order,
            header,
            entry_index,
            data_offset,
        })
    }

    /// Returns an error that includes the actual dtype and `expected_dtype`, unless `is_expected`.
    fn check_dtype(&self, is_expected: bool, expected_dtype: &str) -> Result<()> {
        let name = format_array_name(&self.name);
        match self.header.dtype() {
            _ if is_expected => Ok(()),
            dtype if dtype.uses_pickled_array() => bail!(
                "{name} contains pickled Python objects, which are unsafe to load; save labels with \
                 `.astype(str)`, and numbers with `.astype(float)` (pad rows of unequal length with NaN)"
            ),
            DType::Plain(scalar_type) if scalar_type.type_char() == TypeChar::Complex => {
                bail!("{name} contains complex numbers; save their real part or their magnitude")
            }
            DType::Record(_) => {
                bail!(
                    "{name} contains records, not {expected_dtype}; save each field as an array with `np.savez`"
                )
            }
            dtype => bail!("{name} has dtype {}; expected {expected_dtype}", dtype.descr()),
        }
    }

    fn build_array<T>(&self, values: Vec<T>) -> Result<ArrayD<T>> {
        Ok(ArrayD::from_shape_vec(IxDyn(&self.shape).set_f(self.is_fortran_order), values)?)
    }

    fn convert_to_c_order<T: Clone>(&self, values: Vec<T>) -> Result<Vec<T>> {
        if !self.is_fortran_order {
            return Ok(values);
        }
        let mut ordered_values = try_with_capacity(values.len())?;
        self.build_array(values)?.iter().for_each(|value| ordered_values.push(value.clone()));
        Ok(ordered_values)
    }

    fn decode_values(&self, reader: &mut dyn Read, value_count: usize) -> Result<Vec<f64>> {
        self.check_dtype(self.element_type.is_number(), "numbers")?;
        let mut values = try_with_capacity(value_count)?;
        let mut block = vec![0; BLOCK_LENGTH.min(value_count) * self.element_type.byte_count];
        while values.len() < value_count {
            let block =
                &mut block[..BLOCK_LENGTH.min(value_count - values.len()) * self.element_type.byte_count];
            reader.read_exact(block).context(CORRUPT_FILE_MESSAGE)?;
            self.element_type.decode_into(block, &mut values)?;
        }
        Ok(values)
    }

    fn element_count(&self) -> usize {
        count_elements(&self.shape).unwrap_or(usize::MAX)
    }
}

fn convert_dtype(dtype: &DType) -> ElementType {
    let DType::Plain(scalar_type) = dtype else {
        return ElementType { kind: ElementKind::Other, byte_count: 0, is_big_endian: false };
    };
    let kind = match scalar_type.type_char() {
        TypeChar::Bool => ElementKind::Bool,
        TypeChar::Int => ElementKind::Signed,
        TypeChar::Uint => ElementKind::Unsigned,
        TypeChar::Float => ElementKind::Float,
        TypeChar::ByteStr | TypeChar::UnicodeStr => ElementKind::Text,
        _ => ElementKind::Other,
    };
    ElementType {
        kind,
        byte_count: scalar_type.num_bytes().unwrap_or(0),
        is_big_endian: scalar_type.endianness() == Endianness::Big,
    }
}

enum Container {
    Npy(File),
    Npz(ZipArchive<BufReader<File>>),
}

/// An open `.npy` file, which contains one unnamed array, or `.npz` file.
pub struct NumpyFile {
    container: Container,
    arrays: Vec<ArrayInfo>,
}

impl NumpyFile {
    /// Opens `path` and parses the array headers. No array data is read.
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path)?;
        let file_bytes = file.metadata()?.len();
        let mut prefix = Vec::new();
        (&file).take(NPY_SIGNATURE.len() as u64).read_to_end(&mut prefix)?;
        ensure!(
            has_numpy_signature(&prefix),
            "the file is truncated, or is not a NumPy file; save it with `np.save` or `np.savez`"
        );
        file.rewind()?;
        if prefix == NPY_SIGNATURE {
            let arrays = vec![ArrayInfo::new("", 0, &file, file_bytes)?];
            return Ok(Self { container: Container::Npy(file), arrays });
        }
        let mut zip = ZipArchive::new(BufReader::new(file)).context(CORRUPT_FILE_MESSAGE)?;
        let mut arrays = Vec::new();
        for entry_index in 0..zip.len() {
            let entry = zip.by_index(entry_index)?;
            let Some(name) = entry.name().strip_suffix(".npy").map(str::to_owned) else { continue };
            let max_compression_ratio =
                if entry.compression() == zip::CompressionMethod::Stored { 1 } else { MAX_DEFLATE_RATIO };
            let entry_bytes = entry
                .size()
                .min(entry.compressed_size().min(file_bytes).saturating_mul(max_compression_ratio));
            arrays.push(
                ArrayInfo::new(&name, entry_index, entry, entry_bytes)
                    .with_context(|| format!("in `{name}`"))?,
            );
        }
        ensure!(!arrays.is_empty(), "the zip archive contains no NumPy arrays; save a spreadsheet as CSV");
        Ok(Self { container: Container::Npz(zip), arrays })
    }

    /// Returns the header of each array, in file order.
    pub fn arrays(&self) -> &[ArrayInfo] {
        &self.arrays
    }

    /// Calls `read_data` with the header of the array `name` and a reader positioned at its data.
    fn with_array_data<T>(
        &mut self,
        name: &str,
        read_data: impl FnOnce(&ArrayInfo, &mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let info = self.arrays.iter().find(|info| info.name == name);
        let info = info.with_context(|| format!("array `{name}` not found"))?;
        match &mut self.container {
            Container::Npy(file) => {
                file.seek(SeekFrom::Start(info.data_offset))?;
                read_data(info, &mut BufReader::new(file))
            }
            Container::Npz(zip) => {
                let mut entry = BufReader::new(zip.by_index(info.entry_index)?);
                io::copy(&mut (&mut entry).take(info.data_offset), &mut io::sink())?;
                let values = read_data(info, &mut entry)?;
                // The zip reader verifies the checksum only when it reaches the end of the entry.
                entry
                    .read(&mut [0])
                    .with_context(|| format!("in `{name}`: {CORRUPT_FILE_MESSAGE}"))
                    .map(|_| values)
            }
        }
    }

    /// Reads the numeric array `name`, preserving the file's memory order.
    pub fn read_array(&mut self, name: &str) -> Result<ArrayD<f64>> {
        self.with_array_data(name, |info, reader| {
            info.build_array(info.decode_values(reader, info.element_count())?)
        })
    }

    /// Reads the numeric array `name`, flattened in C order.
    pub fn read_numbers(&mut self, name: &str) -> Result<Vec<f64>> {
        self.with_array_data(name, |info, reader| {
            info.convert_to_c_order(info.decode_values(reader, info.element_count())?)
        })
    }

    /// Reads the numeric array `name` in file order, as `chunk_count` separately allocated chunks of equal length.
    pub fn read_chunks(&mut self, name: &str, chunk_count: usize) -> Result<Vec<Vec<f64>>> {
        self.with_array_data(name, |info, reader| {
            let (chunk_length, mut chunks) = (info.element_count() / chunk_count, Vec::new());
            let chunk_bytes = chunk_length * info.element_type.byte_count;
            // Decode batches of chunks in parallel, because page faults on new memory dominate the cost.
            while chunks.len() < chunk_count {
                let (batch_length, mut batch_bytes) =
                    ((MAX_BATCH_BYTES / chunk_bytes.max(1)).min(chunk_count - chunks.len()), Vec::new());
                if batch_length < 2 || chunk_bytes == 0 {
                    chunks.push(info.decode_values(reader, chunk_length)?);
                    continue;
                }
                reader.take((batch_length * chunk_bytes) as u64).read_to_end(&mut batch_bytes)?;
                ensure!(batch_bytes.len() == batch_length * chunk_bytes, CORRUPT_FILE_MESSAGE);
                let decoded_chunks = batch_bytes
                    .par_chunks(chunk_bytes)
                    .map(|mut encoded_chunk| info.decode_values(&mut encoded_chunk, chunk_length));
                chunks.extend(decoded_chunks.collect::<Result<Vec<_>>>()?);
            }
            Ok(chunks)
        })
    }

    /// Reads the `uint8` array `name`, flattened in C order.
    pub fn read_bytes(&mut self, name: &str) -> Result<Vec<u8>> {
        self.with_array_data(name, |info, reader| {
            info.check_dtype(info.element_type.is_u8(), "uint8")?;
            let mut values = try_with_capacity(info.element_count())?;
            reader.take(info.element_count() as u64).read_to_end(&mut values)?;
            ensure!(values.len() == info.element_count(), CORRUPT_FILE_MESSAGE);
            info.convert_to_c_order(values)
        })
    }

    /// Reads the string array `name`, flattened in C order.
    pub fn read_strings(&mut self, name: &str) -> Result<Vec<String>> {
        self.with_array_data(name, |info, reader| {
            info.check_dtype(info.element_type.kind == ElementKind::Text, "strings")?;
            info.convert_to_c_order(NpyFile::with_header(info.header.clone(), reader).into_vec()?)
        })
    }
}
