"""What a tenant's specs and jobs can reach: its allowed paths, its cache and its own accounts."""

from dataclasses import dataclass
from pathlib import Path

from tunerd_proto.internal import Job, TenantAccounts
from tunerd_server.tenants.tenant import Tenant, read_secret
from tunerd_trainer.data.cache_use import MODELS
from tunerd_trainer.storage.allowed import ONLY_UPLOADS, AllowedPaths, HubAccount


@dataclass(frozen=True)
class Access:
    tenant: Tenant
    cache_dir: Path

    def allowed(self) -> AllowedPaths:
        """For the checks that run in the daemon's own process. Reads the Hub token anew, so that it can be replaced."""
        if (tenant := self.tenant).is_admin:
            return AllowedPaths(self._roots)
        token = read_secret(tenant.hub_token_file) if tenant.hub_token_file else ""
        return AllowedPaths(self._roots, HubAccount(token or False, str(self.cache_dir / MODELS)))

    def granted(self, job: Job) -> Job:
        job.MergeFrom(Job(cache_folder=str(self.cache_dir), allowed_paths=self._roots))
        if not (tenant := self.tenant).is_admin:
            accounts = TenantAccounts(
                hub_cache=str(self.cache_dir / MODELS),
                hub_token_file=str(tenant.hub_token_file or ""),
                aws_credentials_file=str(tenant.aws_credentials_file or ""),
                s3_endpoint=tenant.s3_endpoint,
                gcs_credentials_file=str(tenant.gcs_credentials_file or ""),
                wandb_key_file=str(tenant.wandb_key_file or ""),
            )
            job.accounts.CopyFrom(accounts)
        return job

    @property
    def _roots(self) -> tuple[str, ...]:
        """With no paths listed, the admin may use every path, and any other tenant none."""
        return self.tenant.allow_paths or (() if self.tenant.is_admin else ONLY_UPLOADS)
