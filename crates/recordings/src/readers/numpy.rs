//! Exposes NumPy `.npy` and `.npz` files as named arrays.

use anyhow::{Context, Result};
use itertools::Itertools;
use mcctl_formats::element::ElementKind;
use mcctl_formats::numpy::NumpyFile;
use ndarray::Array2;

use crate::interpret::arrays::source::{ArraySource, Value, Variable, VariableKind};

impl ArraySource for NumpyFile {
    fn list_variables(&self) -> Vec<Variable> {
        let variables = self.arrays().iter().map(|info| {
            let kind = match info.element_type.kind {
                ElementKind::Text => VariableKind::Labels,
                ElementKind::Other => VariableKind::Other,
                _ => VariableKind::Numbers,
            };
            Variable { name: info.name.clone(), shape: info.shape.clone(), kind, ..Variable::default() }
        });
        variables.collect()
    }

    fn load_variable(&mut self, name: &str) -> Result<Value> {
        match self
            .arrays()
            .iter()
            .any(|info| info.name == name && info.element_type.kind == ElementKind::Text)
        {
            true => self.read_strings(name).map(Value::Strings),
            false => self.read_array(name).map(Value::Numbers),
        }
    }

    fn load_matrices(&mut self, name: &str) -> Result<Option<Vec<Array2<f64>>>> {
        let info = self
            .arrays()
            .iter()
            .find(|info| info.name == name)
            .with_context(|| format!("array `{name}` not found"))?;
        let (&[matrix_count, row_count, column_count], false) = (&info.shape[..], info.is_fortran_order)
        else {
            return Ok(None);
        };
        let chunks = self.read_chunks(name, matrix_count)?.into_iter();
        Ok(Some(
            chunks.map(|values| Array2::from_shape_vec((row_count, column_count), values)).try_collect()?,
        ))
    }
}
