//! Reads logs on threads of their own, and hands out their lines in order of time.
//!
//! A server writes a line when its request ends, so the lines of one log are slightly out of order,
//! and rotated files may be given in any order. Each log's lines are therefore held back for a
//! minute of log time and sorted, and the logs are then merged.

use super::line::{Line, LineError};
use super::parser::Parser;
use crate::clock::{MINUTE, Span, WallTime};
use anyhow::{Context, Result};
use bstr::ByteSlice;
use std::io::{self, BufRead, BufReader, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

/// A log is cut into blocks of about this size, and each is parsed on a thread of its own.
const BLOCK_BYTES: usize = 512 << 10;
/// How many blocks of each log are parsed ahead. More would not help, since the gate runs on one
/// thread and keeps up with about this many parsers.
const BLOCKS_AHEAD: usize = 3;
/// A line is handed out once its log has reached a time this much later.
const REORDER_WINDOW: Span = MINUTE;
/// With more lines than this waiting, the earliest is handed out at once, to bound memory.
const MAX_HELD_LINES: usize = 50_000;
const MAX_LINE_LENGTH: u64 = 1 << 20;
/// The report quotes this many bytes of the first unreadable line.
const MAX_SHOWN_LENGTH: usize = 200;
/// The quote ends at the first of these, since a secret may follow: in a query, in a parameter or
/// cookie that stands alone, or among the headers of Caddy or Traefik. In a line that cannot be
/// read, there is no telling where that ends.
const SECRET_MARKS: [&str; 4] = ["?", "=", "\"headers", "\"request_"];
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// One log to replay.
pub struct Input {
    /// What messages call it, such as its path.
    pub name: String,
    /// Its contents, plain or gzipped.
    pub bytes: Box<dyn Read + Send>,
}

/// The lines that gave no request. Blank lines are not counted.
#[derive(Default)]
pub(super) struct LeftOut {
    /// How many are other messages of a server.
    pub skipped: u64,
    /// How many could not be read.
    pub unreadable: u64,
    /// The file name, line number, start and error of the first that could not be read.
    pub first_unreadable: Option<String>,
}

/// The result of parsing one block.
#[derive(Default)]
struct Batch {
    lines: Vec<Line>,
    /// How many lines the block had, including blank and unreadable ones.
    line_count: u64,
    skipped: u64,
    unreadable: u64,
    /// The line number within the block, and what to say of the line.
    first_unreadable: Option<(u64, String)>,
}

/// The thread that is parsing a block, or the error from reading that block.
type PendingBatch = io::Result<std::thread::JoinHandle<Batch>>;

/// One log, and those of its lines that have been parsed so far.
struct Log {
    name: String,
    /// `None` after the last batch.
    batches: Option<Receiver<PendingBatch>>,
    lines_read: u64,
    /// Sorted. Those before `next` have been handed out.
    lines: Vec<Line>,
    next: usize,
    /// How far the log has got. It is the median time of the latest batch, so that one line with a
    /// wrong time cannot move it.
    reached: WallTime,
    left_out: LeftOut,
}

/// The lines of several logs, in order of time.
pub(super) struct Merged {
    logs: Vec<Log>,
    /// The index of the log that gave the last line, and the earliest time in any other log. Until
    /// that time, lines are taken from this log without looking at the others.
    lead: Option<(usize, WallTime)>,
}

impl Merged {
    /// Starts to read and parse every input in the background.
    pub fn start(inputs: Vec<Input>, parser: &Parser) -> Self {
        let logs = inputs
            .into_iter()
            .map(|input| Log::start(input, parser.clone()));
        Self {
            logs: logs.collect(),
            lead: None,
        }
    }

    /// The earliest line that is left, or `None` once every log has ended.
    pub fn next(&mut self) -> Result<Option<&Line>> {
        let still_leads = match self.lead {
            Some((index, until)) => self.logs[index].peek()?.is_some_and(|time| time <= until),
            None => false,
        };
        if !still_leads {
            self.lead = self.find_lead()?;
        }
        let Some((index, _)) = self.lead else {
            return Ok(None);
        };
        let log = &mut self.logs[index];
        let line = &log.lines[log.next];
        log.next += 1;
        Ok(Some(line))
    }

    fn find_lead(&mut self) -> Result<Option<(usize, WallTime)>> {
        let mut heads = Vec::new();
        for (index, log) in self.logs.iter_mut().enumerate() {
            if let Some(time) = log.peek()? {
                heads.push((time, index));
            }
        }
        heads.sort_unstable();
        let runner_up = heads.get(1).map_or(WallTime::MAX, |&(time, _)| time);
        Ok(heads.first().map(|&(_, index)| (index, runner_up)))
    }

    /// The lines that were left out of all the logs together.
    pub fn left_out(self) -> LeftOut {
        let mut total = LeftOut::default();
        for log in self.logs {
            total.add(log.left_out);
        }
        total
    }
}

impl LeftOut {
    fn add(&mut self, later: Self) {
        self.skipped += later.skipped;
        self.unreadable += later.unreadable;
        if self.first_unreadable.is_none() {
            self.first_unreadable = later.first_unreadable;
        }
    }
}

impl Log {
    fn start(input: Input, parser: Parser) -> Self {
        let (sender, batches) = sync_channel(BLOCKS_AHEAD);
        std::thread::spawn(move || {
            if let Err(error) = read(input.bytes, &parser, &sender) {
                // Sending fails only if the replay has already ended.
                let _ = sender.send(Err(error));
            }
        });
        Self {
            name: input.name,
            batches: Some(batches),
            lines_read: 0,
            lines: Vec::new(),
            next: 0,
            reached: WallTime::ZERO,
            left_out: LeftOut::default(),
        }
    }

    /// The time of the next line. It reads on until no earlier line is likely to follow.
    fn peek(&mut self) -> Result<Option<WallTime>> {
        loop {
            let first = self.lines.get(self.next).map(|line| line.time);
            let is_settled = first.is_some_and(|time| time + REORDER_WINDOW <= self.reached);
            let is_full = self.lines.len() - self.next > MAX_HELD_LINES;
            if is_settled || is_full || self.batches.is_none() {
                return Ok(first);
            }
            self.receive()?;
        }
    }

    /// Waits for the next batch and takes in its lines, or notes that the log has ended.
    fn receive(&mut self) -> Result<()> {
        let Some(Ok(pending)) = self.batches.as_ref().map(Receiver::recv) else {
            self.batches = None;
            return Ok(());
        };
        let parser = pending.with_context(|| format!("cannot read {}", self.name))?;
        let batch = parser
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let first = batch
            .first_unreadable
            .map(|(number, text)| format!("{}:{}: {text}", self.name, self.lines_read + number));
        self.left_out.add(LeftOut {
            skipped: batch.skipped,
            unreadable: batch.unreadable,
            first_unreadable: first,
        });
        self.lines_read += batch.line_count;
        self.merge(batch.lines);
        Ok(())
    }

    /// Merges sorted `lines` into those that have not been handed out yet.
    fn merge(&mut self, lines: Vec<Line>) {
        let Some(earliest) = lines.first().map(|line| line.time) else {
            return;
        };
        // Removing used lines moves the others, so it waits until the used ones are the majority.
        if self.next * 2 > self.lines.len() {
            self.lines.drain(..self.next);
            self.next = 0;
        }
        let in_order = self.lines[self.next..].partition_point(|line| line.time <= earliest);
        self.reached = lines[lines.len() / 2].time;
        self.lines.extend(lines);
        self.lines[self.next + in_order..].sort_by_key(|line| line.time);
    }
}

/// Cuts a log into blocks of whole lines, and has each parsed on a thread of its own.
fn read(
    bytes: Box<dyn Read + Send>,
    parser: &Parser,
    batches: &SyncSender<PendingBatch>,
) -> io::Result<()> {
    let mut bytes: Box<dyn BufRead> = Box::new(BufReader::new(bytes));
    if bytes.fill_buf()?.starts_with(&GZIP_MAGIC) {
        bytes = Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(bytes)));
    }
    loop {
        let block = read_block(&mut bytes)?;
        if block.is_empty() {
            return Ok(());
        }
        let parser = parser.clone();
        let parsing = std::thread::spawn(move || parse(&block, parser));
        if batches.send(Ok(parsing)).is_err() {
            // The replay has ended, and needs no more lines.
            return Ok(());
        }
    }
}

/// Reads about [`BLOCK_BYTES`], up to the end of a line. If that line runs on for more than
/// [`MAX_LINE_LENGTH`], the rest of it is skipped.
fn read_block(bytes: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut block = Vec::with_capacity(BLOCK_BYTES + BLOCK_BYTES / 16);
    bytes.take(BLOCK_BYTES as u64).read_to_end(&mut block)?;
    let rest_of_line = bytes.take(MAX_LINE_LENGTH).read_until(b'\n', &mut block)?;
    if rest_of_line as u64 == MAX_LINE_LENGTH && !block.ends_with(b"\n") {
        bytes.skip_until(b'\n')?;
    }
    Ok(block)
}

fn parse(block: &[u8], mut parser: Parser) -> Batch {
    let mut batch = Batch {
        lines: Vec::with_capacity(block.len() / 128),
        ..Batch::default()
    };
    let block = block.to_str_lossy();
    let mut rest = &*block;
    while !rest.is_empty() {
        let length = memchr::memchr(b'\n', rest.as_bytes()).map_or(rest.len(), |at| at + 1);
        let text = rest[..length].trim_start_matches('\u{feff}').trim_ascii();
        rest = &rest[length..];
        batch.line_count += 1;
        if text.is_empty() {
            continue;
        }
        match parser.parse(text) {
            Ok(line) => batch.lines.push(line),
            Err(LineError::OtherMessage) => batch.skipped += 1,
            Err(error) => {
                batch.unreadable += 1;
                if batch.first_unreadable.is_none() {
                    let description = describe(text, error, &parser);
                    batch.first_unreadable = Some((batch.line_count, description));
                }
            }
        }
    }
    batch.lines.sort_by_key(|line| line.time);
    batch
}

/// Why a line is unreadable, and how it starts.
fn describe(text: &str, mut error: LineError, parser: &Parser) -> String {
    let is_cut = text.len() as u64 >= MAX_LINE_LENGTH;
    if is_cut && !matches!(error, LineError::CarriageReturn | LineError::Binary) {
        error = LineError::TooLong;
    }
    if parser.may_see_secrets() {
        return error.to_string();
    }
    let start = &text[..text.floor_char_boundary(MAX_SHOWN_LENGTH)];
    let marks = SECRET_MARKS.iter().filter_map(|mark| start.find(mark));
    match marks.min() {
        Some(end) => format!("{error}: {:?}...", &start[..end]),
        None => format!("{error}: {start:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Policy;

    fn input(name: &str, seconds: &[u32], tail: &str) -> Input {
        let line = |second| {
            format!(
                "203.0.113.1 - - [01/Jan/1970:00:00:{second:02} +0000] \"GET / HTTP/1.1\" 200 0\n"
            )
        };
        let text = seconds.iter().map(line).collect::<String>() + tail;
        Input {
            name: name.into(),
            bytes: Box::new(io::Cursor::new(text)),
        }
    }

    #[test]
    fn logs_are_sorted_and_merged_and_the_first_bad_line_is_located() {
        let file =
            "listeners = [{ address = '127.0.0.1:0' }]\nupstreams.default.servers = 'http://a'";
        let policy = Policy::parse("".as_ref(), file).unwrap();
        let inputs = vec![
            input("a", &[5, 1, 3], "\nbad\n"),
            input("b", &[4, 2], "worse"),
        ];
        let mut merged = Merged::start(inputs, &Parser::new(&policy, None));
        let mut seconds = Vec::new();
        while let Some(line) = merged.next().unwrap() {
            seconds.push(line.time.unix_seconds());
        }
        assert_eq!(seconds, [1, 2, 3, 4, 5]);
        let left_out = merged.left_out();
        assert_eq!(left_out.unreadable, 2);
        let expected = format!("a:5: {}: \"bad\"", LineError::UnknownFormat);
        assert_eq!(left_out.first_unreadable, Some(expected));
    }
}
