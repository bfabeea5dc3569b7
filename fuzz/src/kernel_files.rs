//! A kernel's settings, and the files of a distribution's kernel.

use tandem_linux::config::Settings;
use tandem_linux::distribution::{dependencies, release};

use crate::input::Input;

/// What is accepted must mean the same when it is written out and read again.
pub fn kernel_config(bytes: &[u8]) -> bool {
    let lines = [
        "CONFIG_A=y\n",
        "CONFIG_B=\"a # b\" # c\r\n",
        "# CONFIG_A is not set\r",
        "CONFIG_C=n\n",
        "# note\n",
    ];
    let (input, mut text) = (&mut Input(bytes), Vec::new());
    for _ in 0..=input.below(4) {
        let mut line = input.pick(&lines).as_bytes().to_vec();
        input.spoil(&mut line, 1);
        text.extend(line);
    }
    let (mut settings, mut again) = (Settings::default(), Settings::default());
    if settings.add(&String::from_utf8_lossy(&text)).is_err() {
        return false;
    }
    again.add(&settings.text()).unwrap();
    assert_eq!(again, settings);
    true
}

/// A release becomes part of a path, so it must be one plain name.
pub fn installed_kernel(bytes: &[u8]) -> bool {
    let input = &mut Input(bytes);
    let mut rest = b"HdrS\0\0\0\0\0\0\0\0\x10\x006.1.0-x (y)\0depends=a-b,c\0".to_vec();
    input.spoil(&mut rest, 3);
    let file = [&[0; 0x202][..], &rest, input.0].concat();
    assert!(dependencies(&file).iter().all(|name| !name.is_empty()));
    release(&file).inspect(|it| assert!(!it.contains('/') && !it.starts_with('.'))).is_some()
}
