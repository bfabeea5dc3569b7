//! The two ways to configuration space: a pair of ports, and memory.

use std::sync::Arc;

use super::root::Root;
use crate::bus::Device;
use crate::host::Result;

/// One bus takes this much of the address space.
pub const ECAM_SIZE: u32 = 1 << 20;

const ADDRESS_ENABLE: u32 = 1 << 31;

/// The address register at offset 0, and the data register at offset 4.
pub struct ConfigPorts(pub Arc<Root>);

impl ConfigPorts {
    /// The function, and the offset in its space, that an access to the data register reaches.
    fn target(&self, port: u64, width: usize) -> Option<(usize, usize)> {
        let byte = usize::try_from(port).ok()?.checked_sub(4).filter(|byte| byte + width <= 4)?;
        let address = self.0.address();
        let [register, target, bus, _] = address.to_le_bytes().map(usize::from);
        (address & ADDRESS_ENABLE != 0 && bus == 0).then_some((target, (register & !3) + byte))
    }
}

impl Device for ConfigPorts {
    fn read(&self, offset: u64, data: &mut [u8]) -> Result {
        if offset == 0 && data.len() == 4 {
            data.copy_from_slice(&self.0.address().to_le_bytes());
        } else if let Some((target, offset)) = self.target(offset, data.len()) {
            self.0.read_config(target, offset, data)?;
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result {
        if let (0, Ok(address)) = (offset, data.try_into()) {
            self.0.set_address(u32::from_le_bytes(address));
        } else if let Some((target, offset)) = self.target(offset, data.len()) {
            self.0.write_config(target, offset, data)?;
        }
        Ok(())
    }
}

/// PCI Express's enhanced configuration access mechanism: a page of memory for each function.
pub struct Ecam(pub Arc<Root>);

fn page_and_offset(offset: u64) -> (usize, usize) {
    ((offset >> 12 & 0xff) as usize, (offset & 0xfff) as usize)
}

impl Device for Ecam {
    fn read(&self, offset: u64, data: &mut [u8]) -> Result {
        let (target, offset) = page_and_offset(offset);
        self.0.read_config(target, offset, data)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result {
        let (target, offset) = page_and_offset(offset);
        self.0.write_config(target, offset, data)
    }
}
