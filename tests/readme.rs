//! The programs in the README and the manual are compiled as tests.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/tutorial.md")]
struct Tutorial;

#[cfg(doctest)]
#[doc = include_str!("../docs/pretrained.md")]
struct Pretrained;

#[cfg(doctest)]
#[doc = include_str!("../docs/models.md")]
struct Models;

#[cfg(doctest)]
#[doc = include_str!("../docs/post-training.md")]
struct PostTraining;

#[cfg(doctest)]
#[doc = include_str!("../docs/gradients.md")]
struct Gradients;

#[cfg(doctest)]
#[doc = include_str!("../docs/writing-a-strategy.md")]
struct WritingAStrategy;

#[cfg(doctest)]
#[doc = include_str!("../docs/recipes.md")]
struct Recipes;

#[cfg(doctest)]
#[doc = include_str!("../docs/layers.md")]
struct Layers;

#[cfg(doctest)]
#[doc = include_str!("../docs/data.md")]
struct Data;

#[cfg(doctest)]
#[doc = include_str!("../docs/checkpoints.md")]
struct Checkpoints;

#[cfg(doctest)]
#[doc = include_str!("../docs/strategies.md")]
struct Strategies;

#[cfg(doctest)]
#[doc = include_str!("../docs/pytorch.md")]
struct FromPyTorch;
