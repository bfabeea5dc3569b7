//! The common configuration structure of virtio's PCI transport, `virtio_pci_common_cfg`.

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_F_VERSION_1};
use virtio_queue::QueueT;

use super::queues::{NO_VECTOR, Queues};

/// The offsets of the fields that the guest can write, under the specification's names.
const DEVICE_FEATURE_SELECT: u64 = 0x00;
const DRIVER_FEATURE_SELECT: u64 = 0x08;
const DRIVER_FEATURE: u64 = 0x0c;
const CONFIG_MSIX_VECTOR: u64 = 0x10;
pub(super) const DEVICE_STATUS: u64 = 0x14;
const QUEUE_SELECT: u64 = 0x16;
const QUEUE_SIZE: u64 = 0x18;
const QUEUE_MSIX_VECTOR: u64 = 0x1a;
const QUEUE_ENABLE: u64 = 0x1c;
const QUEUE_DESC: u64 = 0x20;
const QUEUE_DRIVER: u64 = 0x28;
const QUEUE_DEVICE: u64 = 0x30;
pub(super) const COMMON_SIZE: u32 = 0x38;

const VERSION_1: u64 = 1 << VIRTIO_F_VERSION_1;
const FEATURES_OK: u8 = VIRTIO_CONFIG_S_FEATURES_OK.to_le_bytes()[0];

/// The fields that only the transport uses. The others are in the device's [`Queues`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct CommonConfig {
    device_feature_select: u32,
    driver_feature_select: u32,
    driver_features: [u32; 2],
    config_vector: Option<u16>,
    queue_select: u16,
}

impl CommonConfig {
    /// The structure as the guest reads it, for a device with these feature bits 0 to 31.
    pub(super) fn bytes(&self, features: u32, queues: &Queues) -> Vec<u8> {
        let state = queues.state.lock();
        let offered = offered(features).checked_shr(self.device_feature_select.saturating_mul(32));
        let accepted = self.driver_features.get(self.driver_feature_select as usize).copied();
        let mut fields: Vec<(u64, usize)> = vec![
            (self.device_feature_select.into(), 4),
            (offered.unwrap_or(0), 4),
            (self.driver_feature_select.into(), 4),
            (accepted.unwrap_or(0).into(), 4),
            (self.config_vector.unwrap_or(NO_VECTOR).into(), 2),
            (state.queues.len() as u64, 2),
            // The high byte is `config_generation`, which stays 0.
            (state.status.into(), 2),
            (self.queue_select.into(), 2),
        ];
        if let Some((ring, vector)) = state.queues.get(usize::from(self.queue_select)) {
            // `queue_notify_off` is 0, because all queues share one notification address.
            fields.extend([ring.size(), *vector, ring.ready().into(), 0].map(|it| (it.into(), 2)));
            fields
                .extend([ring.desc_table(), ring.avail_ring(), ring.used_ring()].map(|at| (at, 8)));
        }
        fields
            .into_iter()
            .flat_map(|(value, width)| value.to_le_bytes().into_iter().take(width))
            .collect()
    }

    /// Takes any write but that of the status 0, which resets the whole device.
    pub(super) fn write(&mut self, offset: u64, data: &[u8], features: u32, queues: &Queues) {
        match (offset, data) {
            (DEVICE_FEATURE_SELECT, &[a, b, c, d]) => {
                self.device_feature_select = u32::from_le_bytes([a, b, c, d])
            }
            (DRIVER_FEATURE_SELECT, &[a, b, c, d]) => {
                self.driver_feature_select = u32::from_le_bytes([a, b, c, d])
            }
            (DRIVER_FEATURE, &[a, b, c, d]) => {
                if let Some(half) =
                    self.driver_features.get_mut(self.driver_feature_select as usize)
                {
                    *half = u32::from_le_bytes([a, b, c, d]);
                }
            }
            (CONFIG_MSIX_VECTOR, &[a, b]) => self.config_vector = known_vector([a, b], queues),
            (DEVICE_STATUS, &[status]) => {
                let [low, high] = self.driver_features.map(u64::from);
                let agreed = (high << 32 | low) & (VERSION_1 | !offered(features)) == VERSION_1;
                queues.state.lock().status = if agreed { status } else { status & !FEATURES_OK };
            }
            (QUEUE_SELECT, &[a, b]) => self.queue_select = u16::from_le_bytes([a, b]),
            _ => self.write_queue(offset, data, queues),
        }
    }

    fn write_queue(&self, offset: u64, data: &[u8], queues: &Queues) {
        let mut state = queues.state.lock();
        let Some((ring, vector)) = state.queues.get_mut(usize::from(self.queue_select)) else {
            return;
        };
        // An address may be written whole, or one half at a time.
        let is_high_half = offset % 8 == 4;
        let mut words = data.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        let (low, high) = (if is_high_half { None } else { words.next() }, words.next());
        let address_field = if is_high_half { offset - 4 } else { offset };
        match (offset, data) {
            (QUEUE_SIZE, &[a, b]) => ring.set_size(u16::from_le_bytes([a, b])),
            (QUEUE_MSIX_VECTOR, &[a, b]) => {
                *vector = known_vector([a, b], queues).unwrap_or(NO_VECTOR)
            }
            (QUEUE_ENABLE, [1, 0]) => ring.set_ready(true),
            _ if address_field == QUEUE_DESC => ring.set_desc_table_address(low, high),
            _ if address_field == QUEUE_DRIVER => ring.set_avail_ring_address(low, high),
            _ if address_field == QUEUE_DEVICE => ring.set_used_ring_address(low, high),
            _ => {}
        }
    }
}

fn offered(features: u32) -> u64 {
    VERSION_1 | u64::from(features)
}

/// The MSI-X vector that the guest has written, if the device has it.
fn known_vector(bytes: [u8; 2], queues: &Queues) -> Option<u16> {
    Some(u16::from_le_bytes(bytes)).filter(|&vector| usize::from(vector) < queues.interrupts.len())
}
