//! The functions of Linux's modules, from the symbol tables that the kernel keeps for its own reports.

use object::LittleEndian;
use object::elf::{STT_FUNC, Sym64};
use tandem_spec::values::printable;

use crate::image::Image;
use crate::paging::AddressSpace;

/// Linux's modules lie above this, and vmlinux has no symbols for them.
pub(crate) const LINUX_MODULES: u64 = 0xffff_ffff_a000_0000;
const MOST_MODULES: usize = 256;
const MOST_SYMBOLS: u64 = 100_000;
const SYMBOL: u64 = size_of::<Sym64<LittleEndian>>() as u64;
/// In `struct module`, the name follows the list's two pointers.
const NAME: u64 = 16;
/// The fields for the symbols lie within this many bytes after that list.
const FIELDS: u64 = 1024;

struct Function {
    start: u64,
    size: u64,
    /// The addresses of its name and of its module's.
    names: [u64; 2],
}

/// The functions of all modules that are loaded.
pub(crate) struct Modules(Vec<Function>);

impl Modules {
    pub(crate) fn read(image: &Image, space: &AddressSpace) -> Self {
        let head = image.variable("modules").map(|it| it.0);
        let next = |&entry: &u64| space.number(entry, 8).filter(|&it| Some(it) != head);
        let entries = std::iter::successors(head, next).skip(1).take(MOST_MODULES);
        let (mut functions, mut left) = (Vec::new(), MOST_SYMBOLS);
        for entry in entries {
            let Some(table) = Table::of_module(space, entry).filter(|it| it.count <= left) else {
                continue;
            };
            left -= table.count;
            functions.extend(table.functions(space, entry.wrapping_add(NAME)));
        }
        Self(functions)
    }

    /// In Linux's own form, such as `probe+0x1c [my_driver]`.
    pub(crate) fn place(&self, space: &AddressSpace, address: u64) -> Option<String> {
        let function = self.0.iter().find(|it| address.wrapping_sub(it.start) < it.size)?;
        let [name, module] = function.names.map(|start| {
            let mut bytes = [0; 128];
            space.read(start, &mut bytes);
            printable(&String::from_utf8_lossy(bytes.split(|&it| it == 0).next().unwrap_or(&[])))
        });
        Some(format!("{name}+{:#x} [{module}]", address.wrapping_sub(function.start)))
    }
}

/// Linux's `struct mod_kallsyms`.
struct Table {
    symbols: u64,
    count: u64,
    strings: u64,
}

impl Table {
    fn at(space: &AddressSpace, address: u64) -> Option<Self> {
        let field = |offset, size| space.number(address.checked_add(offset)?, size);
        Some(Self { symbols: field(0, 8)?, count: field(8, 4)?, strings: field(16, 8)? })
    }

    /// The offsets in `struct module` depend on the kernel's settings. Its `core_kallsyms` is known by
    /// its strings, which directly follow its symbols. The pointer before it leads to the table in
    /// use, which also has the init functions while those run.
    fn of_module(space: &AddressSpace, entry: u64) -> Option<Self> {
        let is_core_table = |it: Self| {
            it.symbols >= LINUX_MODULES
                && it.count > 0
                && it.symbols.checked_add(it.count * SYMBOL) == Some(it.strings)
        };
        let mut fields = (entry..entry.checked_add(FIELDS)?).step_by(8);
        let core = fields.find(|&it| Self::at(space, it).is_some_and(is_core_table))?;
        Self::at(space, space.number(core.checked_sub(8)?, 8)?)
    }

    fn functions(&self, space: &AddressSpace, module_name: u64) -> Vec<Function> {
        let mut bytes = vec![0; usize::try_from(self.count * SYMBOL).unwrap_or(0)];
        space.read(self.symbols, &mut bytes);
        let symbols: &[Sym64<_>] = object::pod::slice_from_all_bytes(&bytes).unwrap_or_default();
        let function = |it: &Sym64<_>| Function {
            start: it.st_value.get(LittleEndian),
            size: it.st_size.get(LittleEndian),
            names: [self.strings.wrapping_add(it.st_name.get(LittleEndian).into()), module_name],
        };
        symbols.iter().filter(|it| it.st_type() == STT_FUNC).map(function).collect()
    }
}
