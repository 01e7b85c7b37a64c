//! Fetches the credentials that the operator defines in `--secret-providers`.
//!
//! A fetch has up to two steps. The first reads files or runs a `command`, on a thread of its own.
//! For `oauth` and `github_app` it ends with a token request, which the second step sends.
//! `cache` decides when to fetch, `file` loads the definitions, and `private` keeps a policy from
//! reading what they name.

mod aws;
mod cache;
mod command;
mod fetch;
mod file;
mod github_app;
mod oauth;
mod private;
mod spawn;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Response;
use tokio::time::{Instant, timeout_at};

use self::cache::TokenCache;
pub use self::fetch::TokenRequest;
use self::fetch::{Credential, FetchError};
pub use self::file::{Confinement, ProviderFile};
use self::private::{PrivateSources, refusal};
use super::background::BackgroundReader;
use super::per_sandbox::Unavailable;
use super::value::Secret;
use crate::model::{DetailedFailure, Target};
use crate::policy::{Injection, Policy, Problem, Provider, ProviderKind, Rule, SecretSource};
use crate::telemetry::{Metrics, ProviderMetrics, ProviderResult};

/// A command is killed at its timeout, and its thread gets this much longer to say so.
const KILL_TIME: Duration = Duration::from_secs(1);

/// Sends token requests. `outbound` implements it, because only that module dials.
pub trait TokenTransport: Send + Sync {
    fn send(
        &self,
        request: TokenRequest,
    ) -> BoxFuture<'_, Result<Response<Bytes>, DetailedFailure>>;
}

#[derive(Default)]
pub struct ProviderSet {
    file: ProviderFile,
    entries: BTreeMap<Arc<str>, Arc<Entry>>,
    services: OnceLock<Arc<Services>>,
}

struct Services {
    transport: Box<dyn TokenTransport>,
    metrics: ProviderMetrics,
}

struct Entry {
    name: Arc<str>,
    provider: Provider,
    first_step: BackgroundReader<Result<Prepared, FetchError>>,
    cache: Arc<TokenCache>,
}

/// The result of a fetch's first step.
#[derive(Clone)]
enum Prepared {
    Credential(Credential),
    /// A token request, and the function that reads its response.
    Request(Box<TokenRequest>, fn(&Response<Bytes>) -> Result<Credential, FetchError>),
}

/// Why a policy cannot be used with these providers.
#[derive(Debug, thiserror::Error)]
pub enum UnusableProvider {
    #[error("{location}: {message}")]
    Rule { location: String, message: String },
    #[error("{}", refusal(secret, input))]
    Link { secret: String, input: SecretSource },
    #[error("secret `{secret}`: cannot follow the links in its path: {cause}")]
    UnknownLinks { secret: String, cause: String },
    #[error("provider `{name}`: {cause}")]
    Input { name: Arc<str>, cause: FetchError },
}

impl ProviderSet {
    pub fn new(file: ProviderFile) -> Self {
        let entries = file.providers.0.iter().map(|(name, provider)| {
            let kind = provider.kind.clone();
            let timeout = provider.timeout;
            let entry = Entry {
                name: name.clone(),
                provider: provider.clone(),
                first_step: BackgroundReader::new(move || prepare(&kind, timeout)),
                cache: Arc::new(TokenCache::new(name.clone(), provider.refresh)),
            };
            (name.clone(), Arc::new(entry))
        });
        Self { entries: entries.collect(), file, services: OnceLock::new() }
    }

    /// Gives the providers what they need from the running proxy. Nothing is fetched yet.
    pub fn start(
        &self,
        transport: impl TokenTransport + 'static,
        metrics: &Metrics,
    ) -> prometheus::Result<()> {
        let metrics = ProviderMetrics::new(metrics, self.entries.keys().map(|name| &**name))?;
        self.services
            .get_or_init(|| Arc::new(Services { transport: Box::new(transport), metrics }));
        Ok(())
    }

    /// Fails if `rules` could take a credential beyond its `hosts`.
    pub(super) fn check_policy(
        &self,
        policy: &Policy,
        rules: Vec<&Rule>,
    ) -> Result<(), UnusableProvider> {
        match self.file.problems_with(policy, rules, PrivateSources::named_by).into_iter().next() {
            Some(Problem { position, message }) => {
                Err(UnusableProvider::Rule { location: policy.location_at(position), message })
            }
            None => Ok(()),
        }
    }

    /// Fails if a secret's path leads through a link to a provider's file. `check_policy` leaves this
    /// out, because it needs a thread and a timeout.
    pub(super) async fn check_links(
        &self,
        secret: &str,
        source: &SecretSource,
        timeout: Duration,
    ) -> Result<(), UnusableProvider> {
        if self.file.private.is_empty() || !matches!(source, SecretSource::File(_)) {
            return Ok(());
        }
        let (private, source, secret) = (self.file.private.clone(), source.clone(), secret.into());
        match BackgroundReader::new(move || private.reached_by(&source)).read(timeout).await {
            Ok(None) => Ok(()),
            Ok(Some(input)) => Err(UnusableProvider::Link { secret, input }),
            Err(error) => Err(UnusableProvider::UnknownLinks { secret, cause: error.to_string() }),
        }
    }

    /// Checks a provider's files and variables. It runs no command and sends no request, so a
    /// service that is down never holds back a policy.
    pub(super) async fn check_inputs(
        &self,
        name: &str,
        timeout: Duration,
    ) -> Result<(), UnusableProvider> {
        let Some(entry) = self.entries.get(name).filter(|it| it.provider.command().is_none())
        else {
            return Ok(());
        };
        let prepared = entry.prepare(timeout).await;
        prepared.map(drop).map_err(|cause| UnusableProvider::Input { name: name.into(), cause })
    }

    /// Returns the credential for a request to `target`, and fetches it if need be.
    pub(super) async fn get(
        &self,
        name: &Arc<str>,
        target: Option<&Target>,
    ) -> Result<Secret, Unavailable> {
        let found = self.entries.get(name).zip(self.services.get());
        let (entry, services) = found.ok_or_else(|| Unavailable::NoProvider(name.clone()))?;
        if !target.is_some_and(|target| entry.provider.may_be_sent_to(target)) {
            return Err(Unavailable::OtherHost(name.clone()));
        }
        let secret = entry.cache.get(|| entry.clone().fetch_and_count(services.clone())).await;
        secret.map_err(|error| Unavailable::ProviderFailed {
            name: name.clone(),
            cause: error.for_sandbox(),
        })
    }

    /// Returns the last value that a provider gave, even if it is no longer used.
    pub(super) fn latest(&self, name: &str) -> Option<Secret> {
        self.entries.get(name)?.cache.latest()
    }

    /// Reports a 401 for a request that was given these injections at `injected_at`.
    pub fn report_rejection(&self, injections: &[Arc<Injection>], injected_at: Instant) {
        for injection in injections {
            if let Some(SecretSource::Provider(name)) = &injection.source
                && let Some(entry) = self.entries.get(name)
            {
                entry.cache.reject(injected_at);
            }
        }
    }
}

impl Entry {
    async fn fetch_and_count(
        self: Arc<Self>,
        services: Arc<Services>,
    ) -> Result<Credential, FetchError> {
        let result = self.fetch(&*services.transport).await;
        let label = match &result {
            Ok(_) => ProviderResult::Ok,
            Err(FetchError::Timeout(_)) => ProviderResult::Timeout,
            Err(_) => ProviderResult::Failed,
        };
        services.metrics.count(&self.name, label);
        result
    }

    async fn fetch(&self, transport: &dyn TokenTransport) -> Result<Credential, FetchError> {
        let timeout = self.provider.timeout;
        let deadline = Instant::now() + timeout;
        match self.prepare(timeout + KILL_TIME).await? {
            Prepared::Credential(credential) => Ok(credential),
            Prepared::Request(request, read_response) => {
                let response = timeout_at(deadline, transport.send(*request)).await;
                let response = response.map_err(|_| FetchError::Timeout(timeout))?;
                read_response(&response.map_err(FetchError::Transport)?)
            }
        }
    }

    async fn prepare(&self, timeout: Duration) -> Result<Prepared, FetchError> {
        let prepared = self.first_step.read(timeout).await;
        prepared.map_err(|error| FetchError::Input(error.to_string()))?
    }
}

/// Does the part of a fetch that blocks.
fn prepare(kind: &ProviderKind, timeout: Duration) -> Result<Prepared, FetchError> {
    Ok(match kind {
        ProviderKind::Command(command) => {
            Prepared::Credential(command::read_token(&command::run(command, timeout)?)?)
        }
        ProviderKind::AwsKeys(sources) => Prepared::Credential(aws::read_keys(sources)?),
        ProviderKind::AwsCommand(command) => {
            Prepared::Credential(aws::read_process_output(&command::run(command, timeout)?)?)
        }
        ProviderKind::OAuth(client) => {
            Prepared::Request(oauth::request(client)?.into(), oauth::read_response)
        }
        ProviderKind::GitHubApp(app) => {
            Prepared::Request(github_app::request(app)?.into(), github_app::read_response)
        }
    })
}
