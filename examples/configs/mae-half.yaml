# Half precision, on top of another set. Add --trainer.auto_loss_scaling for a scale that adapts.
trainer: {precision: 16.16, stochastic_rounding: true, half_partials: true, loss_scale: 128}
