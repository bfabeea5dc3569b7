/* Bus 0, for devices with registers in BAR 0, MSI-X in BAR 1 and memory in BAR 2. */
#ifndef PCI_H
#define PCI_H

#include <stdint.h>

/* The first slot with this vendor and device, or 0. */
unsigned pci_find(uint16_t vendor, uint16_t device);

/* The address of a BAR, which must be below 4 GiB. */
uintptr_t pci_bar(unsigned slot, unsigned index);

/* The size of a memory BAR below 4 GiB. It turns decoding off, so call it before pci_enable. */
uint32_t pci_bar_size(unsigned slot, unsigned index);

/* Routes the device's MSI-X vector `vector` to interrupt `cpu_vector` of the boot CPU. */
void pci_route(unsigned slot, unsigned vector, unsigned cpu_vector);

/* Turns on decoding, bus mastering and MSI-X. Gives BARs 0 to 2 addresses if nobody has. */
void pci_enable(unsigned slot);

#endif
