//! A slot's memory on each kind of device.

use cpu::{Arena, Cpu, CpuSettings, Level};
use cuda::{Cuda, WeightSlot};
use ops::{Device, Projection, Result};

/// Room for one adapter on one rank.
pub trait LoraSlot<D: Device>: Send {
    /// All that was loaded into it must have been dropped.
    fn clear(&mut self, device: &mut D) -> Result<()>;

    fn load_linear(&mut self, device: &mut D, projection: Projection) -> Result<D::Linear>;
}

/// A back end with an arena of its own. It only packs weights, on the threads of the one that runs.
struct CpuSlot(Cpu);

impl LoraSlot<Cpu> for CpuSlot {
    fn clear(&mut self, device: &mut Cpu) -> Result<()> {
        self.0.use_threads_of(device);
        self.0.forget_weights();
        Ok(())
    }

    fn load_linear(
        &mut self,
        _device: &mut Cpu,
        projection: Projection,
    ) -> Result<<Cpu as Device>::Linear> {
        self.0.load_linear(projection)
    }
}

impl LoraSlot<Cuda> for WeightSlot {
    fn clear(&mut self, device: &mut Cuda) -> Result<()> {
        self.clear(device)
    }

    fn load_linear(
        &mut self,
        device: &mut Cuda,
        projection: Projection,
    ) -> Result<<Cuda as Device>::Linear> {
        self.load_linear(device, projection)
    }
}

pub fn cpu_slots(level: Level, count: usize, bytes: u64) -> Result<Vec<Box<dyn LoraSlot<Cpu>>>> {
    let slot = |_| {
        let settings = CpuSettings {
            level,
            threads: 1,
            peers: None,
        };
        Ok(Box::new(CpuSlot(Cpu::new(settings, Arena::new(bytes)?)?)) as _)
    };
    (0..count).map(slot).collect()
}

pub fn gpu_slots(
    cuda: &mut Cuda,
    count: usize,
    bytes: u64,
) -> Result<Vec<Box<dyn LoraSlot<Cuda>>>> {
    let slot = |_| Ok(Box::new(WeightSlot::new(cuda, bytes)?) as _);
    (0..count).map(slot).collect()
}
