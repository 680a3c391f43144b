//! `sandboxer mcp`: one sandbox as the tools of a Model Context Protocol server, on stdin and stdout.

mod commands;
mod files;
mod history;
mod session;
mod text;

use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    JsonObject, ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
    ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use sandboxer_core::{Error, ErrorCode, Result};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use session::Session;
use tokio::sync::SetOnce;

use crate::commands::{Context, IdentityArgs, SandboxArgs};
use crate::terminal::signals::Signals;

/// A client gives a server some ten seconds to answer, and a pull takes longer. So after this long the server
/// answers, and its tools wait for the sandbox.
const PATIENCE: Duration = Duration::from_secs(3);

const INSTRUCTIONS: &str = "These tools work in one isolated Linux sandbox, whose files last from call to call. \
    A relative path starts at its working directory, which holds a copy of the user's project if there is one. \
    Nothing here changes the user's own files: the user reviews the `diff` and applies it.";

#[derive(Args)]
pub struct McpArgs {
    #[command(flatten)]
    sandbox: SandboxArgs,
    #[command(flatten)]
    identity: IdentityArgs,
}

/// The arguments of a tool. Their doc comments are what the model reads.
trait Call: DeserializeOwned + JsonSchema + 'static {
    const ONLY_READS: bool = false;

    fn answer(self, session: &Session) -> impl Future<Output = Result<String>> + Send;
}

macro_rules! tools {
    ($($name:literal => $call:ty,)*) => {
        fn tools() -> Vec<Tool> {
            vec![$(describe::<$call>($name)),*]
        }

        /// `None` if there is no such tool.
        async fn call(name: &str, arguments: JsonObject, session: &Session) -> Option<Result<String>> {
            match name {
                $($name => Some(answer::<$call>(arguments, session).await),)*
                _ => None,
            }
        }
    };
}

tools! {
    "exec" => commands::Exec,
    "read_file" => files::ReadFile,
    "write_file" => files::WriteFile,
    "edit_file" => files::EditFile,
    "list_dir" => files::ListDir,
    "spawn" => commands::Spawn,
    "read_process" => commands::ReadProcess,
    "kill_process" => commands::KillProcess,
    "diff" => history::Diff,
    "snapshot" => history::Snapshot,
    "rollback" => history::Rollback,
}

fn describe<C: Call>(name: &'static str) -> Tool {
    let schema = schemars::schema_for!(C);
    let description = schema.get("description").and_then(|text| text.as_str()).unwrap_or_default();
    Tool::new(name, description.replace('\n', " "), JsonObject::new())
        .with_input_schema::<C>()
        .annotate(ToolAnnotations::new().read_only(C::ONLY_READS))
}

async fn answer<C: Call>(arguments: JsonObject, session: &Session) -> Result<String> {
    let call: C = serde_path_to_error::deserialize(serde_json::Value::Object(arguments))
        .map_err(|error| invalid(format!("wrong arguments: {error}")))?;
    let note = session.wake().await?.unwrap_or_default();
    match call.answer(session).await {
        Err(error) if !note.is_empty() => {
            Err(Error::new(error.code(), format!("{} {note}", error.message())))
        }
        answer => Ok(note.to_owned() + &answer?),
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidRequest, message)
}

struct Server(Arc<SetOnce<Result<Session>>>);

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sandboxer", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let answered = async {
            match self.0.wait().await {
                Ok(session) => call(&request.name, request.arguments.unwrap_or_default(), session)
                    .await
                    .map(|answer| answer.map_err(|error| text::of_error(&error))),
                Err(error) => Some(Err(format!(
                    "There is no sandbox; tell the user. {}",
                    text::of_error(error)
                ))),
            }
        };
        // Dropping a call ends its command.
        let result = match context.ct.run_until_cancelled(answered).await {
            Some(Some(Ok(text))) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Some(Some(Err(text))) => CallToolResult::error(vec![ContentBlock::text(text)]),
            Some(None) => return Err(ErrorData::invalid_params("there is no such tool", None)),
            None => return Err(ErrorData::internal_error("the call was cancelled", None)),
        };
        Ok(result.into())
    }
}

/// Serves until the client has gone.
pub async fn run(cx: &Context, args: McpArgs) -> Result<()> {
    let mut signals = Signals::catch()?;
    let session = Arc::new(SetOnce::new());
    let open = async {
        let _ = session.set(Session::open(cx, args.sandbox, args.identity.into()).await);
        std::future::pending().await
    };
    let serve = async {
        if let Ok(Err(_)) = tokio::time::timeout(PATIENCE, session.wait()).await {
            return Ok(());
        }
        let failed =
            |cause: String| Error::new(ErrorCode::Io, format!("cannot serve the client: {cause}"));
        let service = Server(Arc::clone(&session)).serve(rmcp::transport::stdio()).await;
        let ended = service.map_err(|error| failed(error.to_string()))?.waiting().await;
        ended.map(drop).map_err(|error| failed(error.to_string()))
    };
    let served = tokio::select! {
        never = open => never,
        served = serve => served,
        () = signals.arrival() => Ok(()),
    };
    match session.get() {
        Some(Ok(session)) => session.close().await.and(served),
        Some(Err(error)) => {
            let same = Error::new(error.code(), error.message());
            Err(error.hint().into_iter().fold(same, Error::with_hint))
        }
        None => served,
    }
}
