# The recording rules pool the counters of all replicas, and then estimate as /v1/savings does.
# The servers' own estimates cannot be combined: bounds do not add, ratios have different weights,
# and servers that share a state directory export the same values.
groups:
  - name: suffice
    rules:
      - record: suffice:audits:increase6h
        expr: sum by (model_name, policy, settings, mode) (increase(suffice_audits_total[6h])) >= 30
      - record: suffice:stops:increase6h
        expr: |
          sum by (model_name, policy, settings, mode) (increase(suffice_requests_total{outcome=~"stopped|shadow"}[6h]))
            or 0 * suffice:audits:increase6h
      - record: suffice:audit_savings:mean6h
        expr: |
          (
            sum by (model_name, policy, settings, mode) (increase(suffice_audit_response_tokens_total{ending="full"}[6h]))
            - sum by (model_name, policy, settings, mode) (increase(suffice_audit_response_tokens_total{ending="early"}[6h]))
          ) / suffice:audits:increase6h
      - record: suffice:audit_savings:variance6h
        expr: |
          clamp_min(
            sum by (model_name, policy, settings, mode) (increase(suffice_audit_squared_savings_total[6h]))
              - suffice:audits:increase6h * suffice:audit_savings:mean6h ^ 2,
            0
          ) / (suffice:audits:increase6h - 1)
      # A stop also pairs with repeats from before the window, so the pairs have an upper limit.
      - record: suffice:stops:squared_weights6h
        expr: |
          suffice:stops:increase6h
            + 2 * (sum by (model_name, policy, settings, mode) (increase(suffice_repeated_stop_pairs_total[6h])) or 0 * suffice:audits:increase6h)
            < suffice:stops:increase6h ^ 2
          or suffice:stops:increase6h ^ 2
      # The first factor approximates Student's 97.5% quantile.
      - record: suffice:net_tokens_saved:margin6h
        expr: |
          (1.96 + 2.372 / (suffice:audits:increase6h - 1)) * sqrt(
            suffice:audit_savings:variance6h
              * (suffice:stops:increase6h ^ 2 / suffice:audits:increase6h + suffice:stops:squared_weights6h)
          )
      - record: suffice:net_tokens_saved:center6h
        expr: |
          suffice:stops:increase6h * suffice:audit_savings:mean6h
            + (sum by (model_name, policy, settings, mode) (increase(suffice_rollback_saved_tokens_total[6h])) or 0 * suffice:audits:increase6h)
            - sum by (model_name, policy, settings, mode) (increase(suffice_tokens_total{kind=~"probe|discarded|audit|calibration"}[6h]))
      - record: suffice:net_tokens_saved:estimate6h
        labels: { bound: value }
        expr: suffice:net_tokens_saved:center6h
      - record: suffice:net_tokens_saved:estimate6h
        labels: { bound: low }
        expr: suffice:net_tokens_saved:center6h - suffice:net_tokens_saved:margin6h
      - record: suffice:net_tokens_saved:estimate6h
        labels: { bound: high }
        expr: suffice:net_tokens_saved:center6h + suffice:net_tokens_saved:margin6h

      - record: suffice:compared_audits:increase6h
        expr: sum by (model_name, policy, settings, mode) (increase(suffice_audits_total{answer!="incomparable"}[6h])) >= 30
      - record: suffice:changed_audits:increase6h
        expr: sum by (model_name, policy, settings, mode) (increase(suffice_audits_total{answer="changed"}[6h]))
      # The Wilson score interval, with z = 1.96.
      - record: suffice:answer_change_ratio:center6h
        expr: (suffice:changed_audits:increase6h + 1.96 ^ 2 / 2) / (suffice:compared_audits:increase6h + 1.96 ^ 2)
      - record: suffice:answer_change_ratio:margin6h
        expr: |
          1.96 * sqrt(
            suffice:changed_audits:increase6h * (1 - suffice:changed_audits:increase6h / suffice:compared_audits:increase6h)
              + 1.96 ^ 2 / 4
          ) / (suffice:compared_audits:increase6h + 1.96 ^ 2)
      - record: suffice:answer_change_ratio:estimate6h
        labels: { bound: value }
        expr: suffice:changed_audits:increase6h / suffice:compared_audits:increase6h
      - record: suffice:answer_change_ratio:estimate6h
        labels: { bound: low }
        expr: suffice:answer_change_ratio:center6h - suffice:answer_change_ratio:margin6h
      - record: suffice:answer_change_ratio:estimate6h
        labels: { bound: high }
        expr: suffice:answer_change_ratio:center6h + suffice:answer_change_ratio:margin6h

      - alert: SufficeChangesAnswers
        expr: max without (bound) (suffice:answer_change_ratio:estimate6h{bound="value"}) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.policy }}{{ with $labels.settings }} ({{ . }}){{ end }} on {{ $labels.model_name }} changed over 10% of audited answers in six hours"
      - alert: SufficeCostsMoreThanItSaves
        # The second operand covers traffic with under 30 audits in six hours. Its gauge outlives
        # a configuration's use, so it requires recent probes.
        # The third covers traffic that is probed but rarely stopped, and so has no audits.
        expr: |
          max by (model_name, policy, settings) (suffice:net_tokens_saved:estimate6h{mode="live", bound="high"}) < 0
          or (
            max by (model_name, policy, settings) (suffice_net_tokens_saved{mode="live", bound="high"}) < 0
            and sum by (model_name, policy, settings) (increase(suffice_tokens_total{mode="live", kind="probe"}[6h])) > 0
            unless max by (model_name, policy, settings) (suffice:audits:increase6h{mode="live"})
          )
          or (
            sum by (model_name, policy, settings) (increase(suffice_tokens_total{mode="live", kind="probe"}[6h]))
              / (1 + (
                sum by (model_name, policy, settings) (increase(suffice_stop_position_tokens_count{mode="live"}[6h]))
                or 0 * sum by (model_name, policy, settings) (suffice_tokens_total{mode="live", kind="probe"})
              )) > 10000
          )
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.policy }}{{ with $labels.settings }} ({{ . }}){{ end }} on {{ $labels.model_name }} spends more tokens on probes than its stops save"
