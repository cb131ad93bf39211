//! Which images the tower's features hold, and which it reads next.
//!
//! An image is read only when a request reaches it, so a prefix hit skips it. It is read a few
//! stages at a time, between steps, and stays until its rows are needed for another.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use executor::Executor;
use models::{Patches, Stage, Vision};
use ops::{Batch, Image};

use crate::generation::Generation;
use crate::prompt::{Placed, coordinates};

/// The tower's turn between two steps, unless a step takes longer.
const TURN: Duration = Duration::from_millis(80);

/// An image's content and its request's salt.
type Key = ([u8; 32], Arc<str>);

pub struct Gallery {
    vision: Vision,
    has_spatial_rope: bool,
    free: Vec<u32>,
    held: HashMap<Key, Held>,
    /// Those that requests have stopped before in this step, the oldest request's first.
    wanted: Vec<(Key, Arc<Image>)>,
    reading: Option<Reading>,
    /// Whether the image that was wanted first found no room.
    is_starved: bool,
    step: u64,
}

struct Held {
    rows: Arc<[u32]>,
    last_step: u64,
}

struct Reading {
    key: Key,
    rows: Arc<[u32]>,
    patches: Arc<Patches>,
    stages: std::vec::IntoIter<Stage>,
}

fn key(generation: &Generation, placed: &Placed) -> Key {
    (placed.content, generation.salt().clone())
}

impl Gallery {
    pub fn new(vision: Vision, has_spatial_rope: bool) -> Self {
        let free = (0..vision.encoder_cache_size() as u32).rev().collect();
        Self {
            vision,
            has_spatial_rope,
            free,
            held: HashMap::new(),
            wanted: Vec::new(),
            reading: None,
            is_starved: false,
            step: 0,
        }
    }

    pub fn begin_step(&mut self) {
        self.step += 1;
        self.wanted.clear();
    }

    pub fn is_ready(&mut self, generation: &Generation, image: usize) -> bool {
        // Later requests must then let go of their images, or they could keep an older one waiting
        // for ever.
        if self.is_starved && !self.wanted.is_empty() {
            return false;
        }
        let placed = &generation.images[image];
        let key = key(generation, placed);
        let held = self
            .held
            .get_mut(&key)
            .map(|held| held.last_step = self.step);
        self.wanted
            .extend(held.is_none().then(|| (key, placed.image.clone())));
        held.is_some()
    }

    /// Tells a batch where its images are. `generations` has one for each slice.
    pub fn illustrate(&self, batch: &mut Batch, generations: &[&Generation]) {
        let is_spatial = self.has_spatial_rope
            && generations
                .iter()
                .any(|generation| !generation.images.is_empty());
        let mut first_row = 0;
        for (slice, generation) in batch.slices.iter().zip(generations) {
            let start = slice.start;
            let end = slice.start + slice.len;
            for placed in generation
                .images
                .iter()
                .filter(|placed| placed.tokens.start < end && start < placed.tokens.end)
            {
                let rows = &self.held[&key(generation, placed)].rows;
                let shared = start.max(placed.tokens.start)..end.min(placed.tokens.end);
                batch.mm_embedding_rows.extend(shared.map(|at| {
                    (
                        rows[at - placed.tokens.start],
                        (first_row + at - start) as u32,
                    )
                }));
            }
            if is_spatial {
                batch
                    .mrope_positions
                    .extend((start..end).map(|position| coordinates(&generation.images, position)));
            }
            first_row += slice.len;
        }
    }

    /// Whether the tower has something to do after this step.
    pub fn is_busy(&self) -> bool {
        self.reading.is_some() || !self.wanted.is_empty()
    }

    /// Takes the tower's turn, after a step that took `step_time`.
    pub fn read(&mut self, executor: &mut dyn Executor, step_time: Duration) -> ops::Result<()> {
        if let Some(abandoned) = self
            .reading
            .take_if(|reading| self.wanted.iter().all(|(key, _)| *key != reading.key))
        {
            self.free.extend(&*abandoned.rows);
        }
        let reading = self.reading.take().or_else(|| self.begin_reading());
        self.is_starved = reading.is_none() && !self.wanted.is_empty();
        let Some(mut reading) = reading else {
            return Ok(());
        };
        let began = Instant::now();
        while let Some(stage) = reading.stages.next() {
            executor.encode_image(reading.patches.clone(), stage)?;
            if reading.stages.len() > 0 && began.elapsed() > TURN.max(step_time) {
                self.reading = Some(reading);
                return Ok(());
            }
        }
        self.held.insert(
            reading.key,
            Held {
                rows: reading.rows,
                last_step: self.step,
            },
        );
        Ok(())
    }

    /// Waits, if room could be made only from images that requests are still passing through.
    fn begin_reading(&mut self) -> Option<Reading> {
        let (key, image) = self.wanted.first()?.clone();
        let tokens = self.vision.shape.tokens(image.size);
        while self.free.len() < tokens {
            let idle = self
                .held
                .iter()
                .filter(|(_, held)| held.last_step < self.step);
            let oldest = idle.min_by_key(|(_, held)| held.last_step)?.0.clone();
            self.free.extend(&*self.held.remove(&oldest)?.rows);
        }
        let rows: Arc<[u32]> = self.free.drain(self.free.len() - tokens..).rev().collect();
        let patches = Patches::new(&self.vision, image, rows.clone());
        Some(Reading {
            key,
            rows,
            stages: patches.stages(&self.vision).into_iter(),
            patches: patches.into(),
        })
    }
}
