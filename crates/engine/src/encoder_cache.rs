//! The encoder cache: which images' embeddings are on the device, and which image the vision
//! encoder runs next.
//!
//! An image is encoded only when a request reaches it, so a prefix cache hit skips it. The encoder
//! runs a few stages at a time, between steps. Its output stays until another image needs the rows.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use executor::Executor;
use models::{EncoderStage, Patches, Vision};
use ops::{Image, Result};
use scheduler::ImageSpan;

/// How long the encoder runs between two steps, unless a step takes longer.
const TIME_SLICE: Duration = Duration::from_millis(80);

pub struct EncoderCache {
    vision: Vision,
    free_rows: Vec<u32>,
    cached: HashMap<ImageKey, CachedImage>,
    /// The images that requests stopped before in this step, the first request's first.
    misses: Vec<MissedImage>,
    in_progress: Option<EncoderJob>,
    /// Whether the first miss found no free rows.
    is_starved: bool,
    step: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct ImageKey {
    mm_hash: [u8; 32],
    cache_salt: Arc<str>,
}

struct CachedImage {
    rows: Arc<[u32]>,
    last_used_step: u64,
}

#[derive(Clone)]
struct MissedImage {
    key: ImageKey,
    image: Arc<Image>,
}

struct EncoderJob {
    key: ImageKey,
    rows: Arc<[u32]>,
    patches: Arc<Patches>,
    remaining_stages: std::vec::IntoIter<EncoderStage>,
}

impl ImageKey {
    fn new(image: &ImageSpan, cache_salt: &Arc<str>) -> Self {
        Self {
            mm_hash: image.mm_hash,
            cache_salt: cache_salt.clone(),
        }
    }
}

impl EncoderCache {
    pub fn new(vision: Vision) -> Self {
        Self {
            free_rows: (0..vision.encoder_cache_size() as u32).rev().collect(),
            vision,
            cached: HashMap::new(),
            misses: Vec::new(),
            in_progress: None,
            is_starved: false,
            step: 0,
        }
    }

    pub fn begin_step(&mut self) {
        self.step += 1;
        self.misses.clear();
    }

    /// Whether this step can use the image. A hit is protected from eviction, and a miss is queued
    /// for the encoder.
    pub fn check_and_update(&mut self, span: &ImageSpan, cache_salt: &Arc<str>) -> bool {
        // Later requests must let their images be evicted, or an earlier one could wait for ever.
        if self.is_starved && !self.misses.is_empty() {
            return false;
        }
        let key = ImageKey::new(span, cache_salt);
        if let Some(cached) = self.cached.get_mut(&key) {
            cached.last_used_step = self.step;
            return true;
        }
        let image = span.image.clone();
        self.misses.push(MissedImage { key, image });
        false
    }

    /// The rows of an image that was a hit in this step.
    pub fn rows(&self, span: &ImageSpan, cache_salt: &Arc<str>) -> Arc<[u32]> {
        self.cached[&ImageKey::new(span, cache_salt)].rows.clone()
    }

    /// Whether the encoder has something to do after this step.
    pub fn has_work(&self) -> bool {
        self.in_progress.is_some() || !self.misses.is_empty()
    }

    /// Runs the encoder for one time slice, after a step that took `step_time`.
    pub fn run_encoder(&mut self, executor: &mut dyn Executor, step_time: Duration) -> Result<()> {
        let is_abandoned =
            |job: &mut EncoderJob| self.misses.iter().all(|miss| miss.key != job.key);
        if let Some(job) = self.in_progress.take_if(is_abandoned) {
            self.free_rows.extend(&*job.rows);
        }
        let job = self.in_progress.take().or_else(|| self.start_job());
        self.is_starved = job.is_none() && !self.misses.is_empty();
        let Some(mut job) = job else {
            return Ok(());
        };
        let started = Instant::now();
        while let Some(stage) = job.remaining_stages.next() {
            executor.encode_image(job.patches.clone(), stage)?;
            if job.remaining_stages.len() > 0 && started.elapsed() > TIME_SLICE.max(step_time) {
                self.in_progress = Some(job);
                return Ok(());
            }
        }
        let cached = CachedImage {
            rows: job.rows,
            last_used_step: self.step,
        };
        self.cached.insert(job.key, cached);
        Ok(())
    }

    /// A job for the first miss, unless its rows could only come from images that this step used.
    fn start_job(&mut self) -> Option<EncoderJob> {
        let MissedImage { key, image } = self.misses.first()?.clone();
        let num_tokens = self.vision.shape.tokens(image.size);
        while self.free_rows.len() < num_tokens {
            let evicted = self.evict_least_recently_used()?;
            self.free_rows.extend(&*evicted.rows);
        }
        let first = self.free_rows.len() - num_tokens;
        let rows: Arc<[u32]> = self.free_rows.drain(first..).rev().collect();
        let patches = Patches::new(&self.vision, image, rows.clone());
        Some(EncoderJob {
            key,
            rows,
            remaining_stages: patches.stages(&self.vision).into_iter(),
            patches: patches.into(),
        })
    }

    fn evict_least_recently_used(&mut self) -> Option<CachedImage> {
        let (key, _) = self
            .cached
            .iter()
            .filter(|(_, cached)| cached.last_used_step < self.step)
            .min_by_key(|(_, cached)| cached.last_used_step)?;
        self.cached.remove(&key.clone())
    }
}
