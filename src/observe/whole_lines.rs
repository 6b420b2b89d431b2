//! Writing lines to a target that may fail in the middle of one, as a full disk does.

use std::io::{self, BufRead, ErrorKind, Write};

/// Finishes a line that a failure has cut before it starts another, so that no two run together.
#[derive(Default)]
pub(super) struct WholeLines {
    /// What the target has not yet taken of that line.
    rest: Vec<u8>,
}

impl WholeLines {
    /// Writes `lines`. After an error, `lines` holds those that are lost.
    pub fn write(&mut self, out: &mut impl Write, lines: &mut &[u8]) -> io::Result<()> {
        let mut rest = &self.rest[..];
        let finished = write_and_advance(out, &mut rest);
        self.rest = rest.to_vec();
        finished?;

        let all = *lines;
        let result = write_and_advance(out, lines);
        let written = &all[..all.len() - lines.len()];
        if written.last().is_some_and(|&byte| byte != b'\n') {
            lines.read_until(b'\n', &mut self.rest)?;
        }
        result.and_then(|()| out.flush())
    }

    /// Gives up a line that was cut, since its start is no longer in the target. Says whether there was one.
    pub fn abandon_cut_line(&mut self) -> bool {
        !std::mem::take(&mut self.rest).is_empty()
    }
}

/// Like [`Write::write_all`], but leaves in `bytes` what was not written.
fn write_and_advance(out: &mut impl Write, bytes: &mut &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match out.write(bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(length) => *bytes = &bytes[length..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a disk with that much room takes, and what is lost.
    fn write(writer: &mut WholeLines, room: usize, lines: &str) -> [String; 2] {
        let mut disk = io::Cursor::new(vec![0; room].into_boxed_slice());
        let mut lost = lines.as_bytes();
        _ = writer.write(&mut disk, &mut lost);
        let taken = &disk.get_ref()[..disk.position() as usize];
        [taken, lost].map(|bytes| str::from_utf8(bytes).unwrap().into())
    }

    #[test]
    fn a_cut_line_is_finished_and_only_lines_that_were_not_begun_are_lost() {
        let writer = &mut WholeLines::default();
        assert_eq!(write(writer, 5, "one\ntwo\nthree\n"), ["one\nt", "three\n"]);
        assert_eq!(write(writer, 1, "four\n"), ["w", "four\n"]);
        assert_eq!(write(writer, 7, "five\nsix\n"), ["o\nfive\n", "six\n"]);
        assert_eq!(write(writer, 2, "seven\n"), ["se", ""]);
        assert!(writer.abandon_cut_line());
        assert_eq!(write(writer, 9, "eight\n"), ["eight\n", ""]);
    }
}
