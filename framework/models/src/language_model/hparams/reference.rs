//! The model that a run is compared with.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, thread};

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::nn::{block, context, device, frozen, lora};
use candle_lightning::prelude::*;
use candle_lightning::weights::{Pretrained, Weights};
use candle_lightning::{Tensors, ensure_config};

use super::{LanguageHparams, Objective};
use crate::decoder::Decoder;
use crate::text::tokenizer_of;

#[derive(Clone)]
enum Reference {
    /// The trained model with the adapters that it started from, or with none.
    Adapters(Arc<Tensors>),
    Copy(Arc<Model<Frozen>>),
}

/// One for each device, read when it is first needed. All modules that are built from clones of the same hyperparameters share
/// them.
#[derive(Clone, Default)]
pub(super) struct References(Arc<Mutex<Vec<(Key, Reference)>>>);

/// The hyperparameters, which may have been changed since they were cloned, and the device.
type Key = (String, Device);

impl fmt::Debug for References {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("References")
    }
}

impl LanguageHparams {
    /// Runs `f` without gradients on the [reference](Self::reference) of a `decoder` that these have built. Under LoRA that is
    /// the decoder itself with its first adapters or none. Otherwise, and whenever a reference is named, it is a frozen copy.
    pub fn with_reference(
        &self,
        decoder: &Decoder,
        f: impl FnOnce(&Decoder) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let run = |model| block::unscheduled(|| context::no_grad(|| f(model)));
        match &self.reference_on(decoder.device())? {
            Reference::Adapters(first) => lora::with_adapters(first.clone(), || run(decoder)),
            Reference::Copy(copy) => run(&copy.0),
        }
    }

    fn reference_source(&self) -> &Path {
        self.reference.as_ref().or(self.first_weights.as_ref()).unwrap_or(&self.pretrained)
    }

    /// A `fit` records what its reference is, and a score of its checkpoint holds the reference against that.
    pub(super) fn settle_reference(&mut self, invocation: Invocation) -> Result<()> {
        let hash_of = |hparams: &Self| Weights::new(hparams.reference_source()).hash();
        if invocation.command == Command::Fit {
            let is_implied = self.needs_reference() && self.reference.is_none();
            self.first_weights = invocation.weights.filter(|_| is_implied).map(Path::to_owned);
            let has_one = self.needs_reference() && !(is_implied && self.from_scratch);
            self.reference_hash = has_one.then(|| hash_of(self)).transpose()?;
            return Ok(());
        }
        if invocation.command == Command::Predict || self.objective != Objective::Dpo {
            return Ok(());
        }
        if invocation.trained_on.is_none() || self.reference_hash.is_none() {
            ensure_config!(
                self.reference.is_some(),
                "give model.reference, the model to compare this one with; only a checkpoint of dpo knows its own"
            );
        } else if self.reference.is_none() || invocation.is_recorded("reference") {
            ensure_config!(
                self.reference_hash == Some(hash_of(self)?),
                "the reference at {:?} has changed since the model was trained; put the original back",
                self.reference_source()
            );
        }
        Ok(())
    }

    fn reference_on(&self, device: &Device) -> Result<Reference> {
        let settings = serde_json::to_string(self).map_err(Error::other)?;
        let mut known = self.references.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_it = |(key, _): &&(Key, _)| key.0 == settings && key.1.same_device(device);
        if let Some((_, reference)) = known.iter().find(is_it) {
            return Ok(reference.clone());
        }
        // A thread of its own has none of the step's settings, such as its precision.
        let read = thread::scope(|scope| scope.spawn(|| self.read_reference(device)).join());
        let reference = read.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        known.push(((settings, device.clone()), reference.clone()));
        Ok(reference)
    }

    fn read_reference(&self, device: &Device) -> Result<Reference> {
        ensure_config!(
            !self.from_scratch || self.reference.is_some(),
            "a model that starts from random weights needs a model.reference"
        );
        let source = self.reference_source();
        // A reference that is named may be another model than the one under the adapters.
        let is_own_base = self.reference.is_none() && source == self.pretrained;
        if is_own_base && self.lora.rank > 0 && self.lora.modules_to_save.is_empty() {
            let mut first = self.architecture()?.weights(source).tensors(lora::is_adapter)?;
            for tensor in first.values_mut() {
                *tensor = device::moved(tensor, device)?;
            }
            return Ok(Reference::Adapters(first.into()));
        }
        let hparams = self.of_copy(source)?;
        let copy = Model::<Frozen>::new(&hparams, 0)?;
        Ok(Reference::Copy(
            if device.is_cpu() { copy } else { copy.to_device(&hparams, device)? }.into(),
        ))
    }

    /// Those of the model at `source`, which has this one's tokens.
    fn of_copy(&self, source: &Path) -> Result<Self> {
        let (stored, own) = (Pretrained::open(source)?, self.architecture()?);
        let mut copy = Self { base_format: self.base_format, ..Self::new(source) };
        if source.is_file() {
            // A checkpoint or a bare file of weights has no `config.json`.
            copy.architecture = Some(own.clone());
            if stored.names()?.iter().any(|name| lora::is_adapter(name)) {
                copy.lora = self.lora.clone();
            }
        } else {
            copy.lora = stored.adapters()?.unwrap_or_default();
            if self.reference.is_some() && stored.find("tokenizer.json")?.is_some() {
                self.check_tokens_of(source)?;
            }
        }
        copy.architecture = Some(copy.architecture()?.grown_to(own.vocab_size()));
        Ok(copy)
    }

    /// The trained model may have further tokens, and other names for special ones.
    fn check_tokens_of(&self, reference: &Path) -> Result<()> {
        let own = self.formatter_in_use()?.tokenizer().get_vocab(false);
        let theirs = tokenizer_of(reference)?.get_vocab(false);
        let others =
            theirs.iter().filter(|&(token, id)| own.get(token).is_some_and(|own| own != id));
        ensure_config!(
            others.count() == 0,
            "model.reference {reference:?} has another tokenizer than the model, so their probabilities cannot be compared"
        );
        Ok(())
    }
}

/// A decoder whose published weights stay as they are stored.
struct Frozen(Decoder);

impl LightningModule for Frozen {
    type Config = LanguageHparams;
    type Batch = Tensor;

    fn new(hparams: &LanguageHparams, vb: VarBuilder) -> Result<Self> {
        frozen::hold(hparams.base_format, || hparams.build(vb)).map(Self)
    }

    fn pretrained(hparams: &LanguageHparams) -> Result<Option<Weights>> {
        hparams.weights()
    }

    fn training_step(&self, _: &Tensor, _: &mut Step) -> Result<Tensor> {
        Err(Error::other("a reference is never trained"))
    }

    fn configure_optimizers(hparams: &LanguageHparams) -> Optimizers {
        hparams.optimizers()
    }
}
