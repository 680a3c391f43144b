//! A guest that a workload has taken over, and that says whatever suits it. The host must come back
//! with a result or an error, within its bounds, and write nowhere but where it was told to.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use sandboxer_core::backend::{
    Backend, Capability, Created, Plan, Purpose, SandboxContext, Started, Transport, async_trait,
};
use sandboxer_core::profile::Profile;
use sandboxer_core::{Broker, ErrorCode, Reachability, Result, Sandbox};
use sandboxer_guest::error::Fault;
use sandboxer_guest::tree::{Entry, Mtime};
use sandboxer_guest::wire::{
    Exit, FileInfo, FileKind, Item, Message, ProcessInfo, Request, Server, Stream,
};
use tempfile::TempDir;

const ESCAPE: &str = "\x1b]0;owned\x07";
const SECOND: Duration = Duration::from_secs(1);

/// Makes the answer to a request.
type Script = Box<dyn FnMut() -> Box<dyn Iterator<Item = Item> + Send> + Send>;

#[derive(Clone)]
struct Liar(Arc<Mutex<Script>>);

impl Liar {
    fn says<I: Iterator<Item = Item> + Send + 'static>(
        &self,
        mut script: impl FnMut() -> I + Send + 'static,
    ) {
        *self.0.lock().unwrap() = Box::new(move || Box::new(script()));
    }

    async fn answer(self, request: Request, stream: Stream) -> std::result::Result<(), Fault> {
        if let Request::Probe = request {
            return stream.send(&Message::Probe(Default::default())).await;
        }
        if let Request::Claim(_) = request {
            stream.send(&Message::Done).await?;
            stream.recv().await?;
            return stream.send(&Message::Done).await;
        }
        let items = self.0.lock().unwrap()();
        for (count, item) in items.enumerate() {
            // An answer without end must let a paused clock move.
            if count > 20 {
                tokio::time::sleep(SECOND / 10).await;
            }
            stream.send_item(item).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Backend for Liar {
    fn name(&self) -> &str {
        "liar"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::OwnerExec]
    }

    async fn plan(&self, _: &Profile) -> Result<Plan> {
        Ok(Plan::default())
    }

    async fn create(&self, context: &SandboxContext) -> Result<Created> {
        let mut created = Created::default();
        fs::create_dir(created.host_workspace.insert(context.dir().join("work")))?;
        Ok(created)
    }

    async fn start(&self, _: &SandboxContext, _: Purpose) -> Result<Started> {
        Ok(Started::default())
    }

    async fn stop(&self, _: &SandboxContext) -> Result<()> {
        Ok(())
    }

    fn reachability(&self, _: &SandboxContext) -> Reachability {
        Reachability::default()
    }

    async fn remove(&self, _: &SandboxContext) -> Result<()> {
        Ok(())
    }

    async fn connect(&self, _: &SandboxContext) -> Result<Transport> {
        let ((from_guest, to_host), (from_host, to_guest)) =
            (tokio::io::duplex(1 << 16), tokio::io::duplex(1 << 16));
        let liar = self.clone();
        tokio::spawn(Server::serve(from_host, to_host, move |request, stream| {
            tokio::spawn(liar.clone().answer(request.unwrap(), stream));
        }));
        Ok(Transport::new(from_guest, to_guest))
    }
}

async fn taken_over() -> (TempDir, Liar, Sandbox) {
    taken_over_with(&[]).await
}

async fn taken_over_with(settings: &[(&str, &str)]) -> (TempDir, Liar, Sandbox) {
    let root = tempfile::tempdir().unwrap();
    let liar = Liar(Arc::new(Mutex::new(Box::new(|| Box::new(std::iter::empty())))));
    let broker = Broker::builder().state_dir(root.path().join("state")).backend(liar.clone());
    let mut create = broker.build().unwrap().create().backend("liar").allow_unisolated(true);
    for (key, value) in settings {
        create = create.set(*key, *value);
    }
    let sandbox = create.await.unwrap();
    (root, liar, sandbox)
}

fn for_ever(item: fn() -> Item) -> impl FnMut() -> std::iter::RepeatWith<fn() -> Item> {
    move || std::iter::repeat_with(item)
}

#[tokio::test(start_paused = true)]
async fn an_answer_without_end_meets_a_bound() {
    let (root, liar, sandbox) = taken_over().await;
    let exec = async || sandbox.exec(["true"]).timeout(SECOND).await.unwrap_err().code();
    let lies: [fn() -> Item; 4] = [
        || Item::Data(vec![0; 200_000].into()),
        || Item::Stderr(vec![0].into()),
        || Item::Message(Message::Queued),
        || Item::Message(Message::Started),
    ];
    for lie in lies {
        liar.says(for_ever(lie));
        let started = tokio::time::Instant::now();
        assert_eq!(exec().await, ErrorCode::ConnectionLost);
        assert!(started.elapsed() < 20 * SECOND);
    }
    liar.says(for_ever(lies[0]));
    let read = sandbox.read_file("file").max_bytes(1 << 20).await.unwrap_err();
    assert!(matches!(read.code(), ErrorCode::TooLarge | ErrorCode::ConnectionLost), "{read}");

    tokio::time::resume();
    let file = Entry::File { name: "".into(), mode: 0o644, mtime: Mtime { seconds: 0, nanos: 0 } };
    liar.says(move || {
        std::iter::once(Item::Message(Message::Entry(file.clone()))).chain(for_ever(lies[0])())
    });
    let to = root.path().join("download");
    let download = sandbox.download("file", &to).max_bytes(500_000).await.unwrap_err();
    assert_eq!((download.code(), to.exists()), (ErrorCode::TooLarge, false));
}

#[tokio::test(start_paused = true)]
async fn pauses_put_a_deadline_off_for_no_longer_than_a_sandbox_lives() {
    let (_root, liar, sandbox) = taken_over_with(&[("ttl", "60"), ("max_ttl", "60")]).await;
    liar.says(|| {
        let pause = || [Message::Paused, Message::Resumed { after: Duration::MAX }];
        std::iter::repeat_with(pause).flatten().map(Item::Message)
    });
    let started = tokio::time::Instant::now();
    let error = sandbox.exec(["true"]).timeout(SECOND).await.unwrap_err();
    assert_eq!(error.code(), ErrorCode::ConnectionLost);
    // The clock is simulated.
    assert!((60 * SECOND..90 * SECOND).contains(&started.elapsed()));
}

/// Mostly the steps of a tree, with names and links that aim at `outside`.
fn random_item(random: &mut Rng, outside: &Path) -> Item {
    let names = ["a", "a", "a", "b", "b", "c", ".git", "..", "../a", "a/b", "", ".", "\0", ESCAPE];
    let name = names[random.usize(..names.len()).min(random.usize(..names.len()))].into();
    let (mode, number) = (random.u32(..), [0, 1, u64::MAX][random.usize(..3)]);
    let mtime = Mtime { seconds: random.i64(..), nanos: random.u32(..1_000_000_100) };
    let target = [outside.into(), outside.join("a").into()].into_iter().nth(random.usize(..2));
    Item::Message(match random.u8(..24) {
        0..3 => Message::Entry(Entry::Dir { name, mode, mtime }),
        3..6 => Message::Entry(Entry::File { name, mode, mtime }),
        6..9 => Message::Entry(Entry::Link { name, target: target.unwrap(), mtime }),
        9..12 => Message::Entry(Entry::Up),
        12 => Message::Entry(Entry::Special { name }),
        13..16 => Message::Done,
        16..18 => return Item::Data((0..random.u8(1..)).map(|_| random.u8(..)).collect()),
        18 => Message::Exited {
            exit: Exit::Signal(random.u8(..)),
            duration: Duration::MAX,
            reached: Default::default(),
        },
        19 => Message::Info(FileInfo { name, kind: FileKind::File, size: number, mode, mtime }),
        20 => Message::Lost { stderr: random.bool(), bytes: number },
        21 => Message::Failed(Fault::lost(ESCAPE)),
        22 => Message::Account(Some(ESCAPE.into())),
        _ => Message::Process(ProcessInfo {
            number,
            argv: vec![ESCAPE.into()],
            pid: mode,
            member: None,
            pty: None,
            ring: mode,
            attached: false,
            running: random.bool(),
        }),
    })
}

#[tokio::test]
async fn no_answer_breaks_the_host_or_places_a_file_outside() {
    let (root, liar, sandbox) = taken_over().await;
    let [outside, inside] = ["outside", "inside"].map(|name| root.path().join(name));
    [&outside, &inside].iter().for_each(|path| fs::create_dir(path).unwrap());
    let (mut random, aim) = (Rng::with_seed(1), outside.clone());
    liar.says(move || {
        let mtime = Mtime { seconds: 0, nanos: 0 };
        let top = Item::Message(Message::Entry(Entry::Dir { name: "".into(), mode: 0, mtime }));
        let start = [top, Item::Message(Message::Done)].into_iter().nth(random.usize(..3));
        let rest: Vec<_> = (0..random.u8(..12)).map(|_| random_item(&mut random, &aim)).collect();
        start.into_iter().chain(rest)
    });

    let mut successes = 0;
    for round in 0..2000 {
        let outcome = match round % 10 {
            0 => sandbox.exec(["true"]).await.map(|result| drop(serde_json::json!(result))),
            1 => sandbox.list_dir(".").await.map(|list| drop(serde_json::json!(list))),
            2 => sandbox.stat("a").await.map(|info| drop(serde_json::json!(info))),
            3 => sandbox.snapshot().await.map(drop),
            4 => sandbox.diff().await.map(drop),
            5 => sandbox.grant("member").await.map(drop),
            6 => {
                async {
                    let process = sandbox.spawn(["true"]).await?;
                    let (read, result) = (process.read().await, process.wait().await);
                    read.and(result.map(|result| drop(serde_json::json!(result))))
                }
                .await
            }
            _ => sandbox.download(".", inside.join("tree")).await.map(drop),
        };
        match outcome {
            Ok(()) => successes += 1,
            Err(error) => assert!(
                error.code() != ErrorCode::Internal && !error.to_string().contains('\x1b'),
                "{error:?}"
            ),
        }
    }
    assert!(successes > 20, "only {successes} lies were believed, so few can have gone deep");
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
    let names = |path| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names(&*inside).collect::<Vec<_>>(), ["tree"]);
    assert_eq!(names(root.path()).count(), 3);
    let unsafe_modes = ["-perm", "/6000", "-type", "f"];
    let found = std::process::Command::new("find").arg(root.path()).args(unsafe_modes).output();
    assert_eq!(found.unwrap().stdout, b"");
}
