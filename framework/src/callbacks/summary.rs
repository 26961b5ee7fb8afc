use indexmap::IndexMap;
use indicatif::{DecimalBytes, HumanCount};

use super::Callback;
use crate::nn::ParamStore;
use crate::settings;
use crate::{Result, Run, console};

settings! {
    /// Prints a table of the model's layers when training starts. Its type is `model_summary`, and a
    /// Trainer has one unless `enable_model_summary` is off.
    pub struct ModelSummary {
        /// How many parts of a dotted name make a row; 1 by default.
        max_depth: usize = 1,
    }
}

impl ModelSummary {
    /// A row for each top-level layer.
    pub fn new() -> Self {
        Self::default()
    }

    /// The table for the parameters in `store`.
    pub fn table(&self, store: &ParamStore) -> String {
        let mut layers = IndexMap::<String, (Vec<Vec<usize>>, [usize; 2])>::new();
        let (mut totals, mut bytes) = ([0; 2], 0);
        for parameter in store.parameters() {
            let (tensor, kind) = (parameter.tensor(), usize::from(!parameter.is_trainable()));
            let layer = parameter
                .name()
                .split('.')
                .take(self.max_depth.max(1))
                .collect::<Vec<_>>()
                .join(".");
            let (shapes, counts) = layers.entry(layer).or_default();
            shapes.push(tensor.dims().to_vec());
            counts[kind] += tensor.elem_count();
            totals[kind] += tensor.elem_count();
            bytes += tensor.elem_count() * tensor.dtype().size_in_bytes();
        }
        let row = |name: &str, shapes: String, counts: [usize; 2]| {
            [name.to_owned(), shapes]
                .into_iter()
                .chain(counts.map(|count| HumanCount(count as u64).to_string()))
                .collect()
        };
        let mut rows = vec![["Layer", "Shapes", "Trainable", "Frozen"].map(String::from).to_vec()];
        for (name, (shapes, counts)) in &layers {
            let listed =
                || shapes.iter().map(|shape| format!("{shape:?}")).collect::<Vec<_>>().join(" ");
            rows.push(row(
                name,
                if shapes.len() <= 2 { listed() } else { format!("{} tensors", shapes.len()) },
                *counts,
            ));
        }
        rows.push(row("Total", DecimalBytes(bytes as u64).to_string(), totals));
        console::table(&rows)
    }
}

#[typetag::serde(name = "model_summary")]
impl Callback for ModelSummary {
    fn on_fit_start(&mut self, run: &mut Run) -> Result<()> {
        console::info(self.table(run.store()));
        Ok(())
    }
}
